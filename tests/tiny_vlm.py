"""Tiny processors and models for images and text, with random weights, built offline."""

from pathlib import Path

import pytest
import torch

from tests import tiny_lm

FAMILIES = [
    "Llava",
    "LlavaNext",
    "Idefics3",
    "SmolVLM",
    "Gemma3",
    "Qwen2VL",
    "Qwen2_5_VL",
    "Qwen3VL",
]
_TOKENS = [
    *("<image>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
]
_LAYERS = {"intermediate_size": 16, "num_attention_heads": 2, "initializer_range": 0.3}
_PINS = [[16, 32], [32, 16], [32, 32]]


def _template(image, start):
    """It takes only lists of parts, as many real ones do."""
    return (
        f"{start}{{% for message in messages %}}<|start|>{{{{ message.role + '\n' }}}}"
        "{% for part in message.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{{ '<|end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
    )


def processor(family):
    transformers = pytest.importorskip("transformers")
    tokenizer = tiny_lm.tokenizer(None)
    tokenizer.add_special_tokens({"additional_special_tokens": _TOKENS})
    square = {"height": 16, "width": 16}
    clip = {"size": {"shortest_edge": 16}, "crop_size": square}
    keys, image, start = {}, "<image>", tiny_lm.BOS
    if family.startswith("Llava"):  # whose templates leave the start token to the tokenizer
        start, keys = "", {"patch_size": 8, "num_additional_image_tokens": 1}
        keys["vision_feature_select_strategy"] = "default"
        images = transformers.CLIPImageProcessorPil(**clip)
        if family == "LlavaNext":
            images = transformers.LlavaNextImageProcessorPil(**clip, image_grid_pinpoints=_PINS)
    elif family == "Gemma3":
        names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        tokenizer = type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer,
            extra_special_tokens=names,
            **tokenizer.special_tokens_map,
        )
        images, image = transformers.Gemma3ImageProcessorPil(size=square), "<boi>"
        keys = {"image_seq_length": 4}
    elif family.startswith("Qwen"):
        pytest.importorskip("torchvision")
        size = {"shortest_edge": 64, "longest_edge": 1000}
        images = transformers.Qwen2VLImageProcessor(size=size, patch_size=4)
        keys = {"video_processor": transformers.Qwen2VLVideoProcessor()}
        image = "<|vision_start|><|image_pad|><|vision_end|>"
    else:
        keys = {"image_seq_len": 1}
        if family == "SmolVLM":
            pytest.importorskip("torchvision"), pytest.importorskip("num2words")
            keys["video_processor"] = transformers.SmolVLMVideoProcessor()
        images = getattr(transformers, f"{family}ImageProcessorPil")(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
    return getattr(transformers, f"{family}Processor")(
        image_processor=images, tokenizer=tokenizer, chat_template=_template(image, start), **keys
    )


def model(family):
    """The same weights at each call. Its logits depend clearly on images and positions."""
    import transformers

    tokenizer = processor(family).tokenizer
    text = _LAYERS | {"hidden_size": 16, "num_hidden_layers": 2, "num_key_value_heads": 2}
    text |= {"vocab_size": len(tokenizer), "head_dim": 8}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
    vision = _LAYERS | {"hidden_size": 8, "num_hidden_layers": 2, "image_size": 16, "patch_size": 8}
    keys = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>")}
    if family.startswith("Qwen"):
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1]}
        text["rope_parameters"]["rope_theta"] = 10.0
        vision = {"depth": 1, "num_heads": 2, "patch_size": 4, "hidden_size": 16}
        vision |= {"embed_dim": 16, "out_hidden_size": 16, "intermediate_size": 16}
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        keys = {"image_token_id": tokenizer.convert_tokens_to_ids("<|image_pad|>")}
    elif family == "Gemma3":
        keys = {"image_token_index": keys["image_token_id"], "mm_tokens_per_image": 4}
    elif family == "LlavaNext":
        keys["image_grid_pinpoints"] = _PINS
    elif family != "Llava":
        keys["pad_token_id"] = 0
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=vision, **keys
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = transformers.AutoModelForImageTextToText.from_config(config)
        for weights in network.parameters():
            if weights.ndim > 1:  # Gemma's projection of images starts at zero
                torch.nn.init.normal_(weights, std=0.3)
    return network.eval()


def save(family, folder="tiny", with_model=False):
    """Returns the folder, for dataset.processor and model.pretrained."""
    if with_model:
        model(family).save_pretrained(folder)
    processor(family).save_pretrained(folder)
    return Path(folder)
