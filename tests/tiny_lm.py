"""A tiny tokenizer and a tiny Llama with random weights, built offline and saved to a folder."""

from pathlib import Path

PAD, BOS, START, END = "<pad>", "<s>", "<|start|>", "<|end|>"  # ids 0 to 3; END is also the EOS
# Like most real templates, it writes the BOS itself and has no {% generation %} block.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|start|>' + message.role + '\n' + message.content + '<|end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
_WORDS = "system user assistant the a is what and of good fine bad cat dog red blue"


def tokenizer(template=TEMPLATE):
    """Bytes and a few merges, so it takes any text. As Llama's does, it puts BOS before a text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = [PAD, BOS, START, END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = [space + word for space in ("Ġ", "") for word in _WORDS.split()]
    merges = list(dict.fromkeys((w[:n], w[n]) for w in words for n in range(1, len(w))))
    vocabulary = {token: n for n, token in enumerate([*tokens, *map("".join, merges)])}
    core = Tokenizer(models.BPE(vocabulary, merges))
    core.add_special_tokens([PAD, BOS, START, END])
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=PAD, bos_token=BOS, eos_token=END, chat_template=template
    )


def model(**settings):
    """The same weights at each call. `settings` are LlamaConfig's, such as attention_dropout."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tiny = {
        "vocab_size": len(tokenizer()),
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 512,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 3,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return LlamaForCausalLM(LlamaConfig(**tiny | settings))


def save_tokenizer(folder="tiny", template=TEMPLATE):
    """Returns the folder, for dataset.tokenizer."""
    tokenizer(template).save_pretrained(folder)
    return Path(folder)


def save(folder="tiny", **settings):
    """Both of them. Returns the folder, for dataset.tokenizer and model.pretrained."""
    model(**settings).save_pretrained(folder)
    return save_tokenizer(folder)
