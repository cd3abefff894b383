"""A tiny BERT and a tiny T5 with random weights and one tokenizer, built offline."""

import random

from tests import samples

WORDS = "the a is good bad cat dog red blue paris anna in say".split()
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", "##ish", *WORDS]


def tokenizer(folder="tiny", **settings):
    """It is also saved in the folder."""
    from transformers import BertTokenizer

    made = BertTokenizer({piece: n for n, piece in enumerate(PIECES)}, **settings)
    made.save_pretrained(folder)
    return made


def save_bert(folder="tiny"):
    """Without a head, as a pretrained one comes."""
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(PIECES), num_hidden_layers=1, initializer_range=0.2, **sizes)
    _save(BertModel, config, folder)


def save_t5(folder="tiny"):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 3}
    config = T5Config(vocab_size=len(PIECES), dropout_rate=0.0, **sizes, **ids)
    _save(T5ForConditionalGeneration, config, folder)


def _save(kind, config, folder):
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kind(config).save_pretrained(folder)
    tokenizer(folder)


def auto(task, folder):
    name = f"transformers.AutoModelFor{task}.from_pretrained"
    return f"model._target_={name} model.pretrained_model_name_or_path={folder}"


TAGS = {"anna": "PER", "paris": "LOC"}
TEXT = "input_ids:{kind:text,tokenizer:tiny,"
FIELDS = {
    "SequenceClassification": TEXT + "columns:[a,b]},labels:{kind:label,column:mood}",
    "TokenClassification": TEXT + "column:a,tags:ner,max_length:9}",
    "Seq2SeqLM": TEXT + "column:b,prefix:say},labels:{kind:text,column:mood}",
}


def job(task):
    """The overrides for 60 rows, from which each task can be learnt."""
    draw, rows = random.Random(0), []
    for n in range(60):
        words = draw.choices(["anna", "paris", "cats", "in"], k=draw.randrange(1, 4))
        mood, tags = ["good", "bad"][n % 2], [TAGS.get(word, "O") for word in words]
        rows.append({"a": " ".join(words), "b": f" {mood} dog", "mood": mood, "ner": tags, "id": n})
    samples.write_jsonl("rows.jsonl", rows)
    save_t5() if task == "Seq2SeqLM" else save_bert()
    data = (
        f"dataset=table dataset.path=rows.jsonl dataset.fields={{{FIELDS[task]}}} dataset.keep=id"
    )
    return f"{data} {auto(task, 'tiny')} lr=0.02"
