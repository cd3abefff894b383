"""Decodes predicted ids into a tag for each word, or into generated text."""

import math
from itertools import chain
from typing import Any

import numpy as np
import torch
from lightning import LightningModule

from datamod.aliases import Batch, Cell
from datamod.config.info import Info
from datamod.datasets.column_names import listed
from datamod.datasets.composed import ComposedReader
from datamod.datasets.fields.tokens.tags import TaggedField
from datamod.datasets.fields.tokens.tokenizer import TextTokenizer
from datamod.pipeline.data.dataset import SplitData
from datamod.training.networks import MAX_GENERATED_TOKENS, model_arguments


def predicted_tags(
    outputs: list[list[int]], rows: np.ndarray, info: Info, data: SplitData
) -> list[list[Cell]]:
    """Returns each row's word tags, from a class for each token. A truncated word gets None."""
    readers = [part.reader for part in data.members_or_self]
    fields: list[TaggedField | None] = [
        each.first(TaggedField) for each in readers if isinstance(each, ComposedReader)
    ]
    starts = list(chain(*(field.word_starts() for field in fields if field)))
    classes, cells = info.classes or [], []
    for codes, row in zip(outputs, rows):
        places = starts[row].tolist() if starts else range(len(codes))
        tags = [classes[codes[place]] if 0 <= place < len(codes) else None for place in places]
        cells.append(tags)
    return cells


def predicted_texts(outputs: list[list[int]], data: SplitData) -> list[str]:
    """Decodes each row's ids with the tokenizer of the training targets."""
    part = data.members_or_self[0]
    tokenizer = TextTokenizer(part.fitted["fields"]["labels"]["state"]["tokenizer"], None)
    return [tokenizer.decode(ids, skips_special=True).strip() for ids in outputs]


def generated_text(module: Any, batch: Batch, data: SplitData) -> str | list[int]:
    """Returns a causal model's continuation of the batch's one prompt; ids without a tokenizer."""
    network, batch = module.network, on_device(module, batch)
    arguments = model_arguments(network, batch, module.info)
    arguments.pop("labels", None)
    prompt = arguments["input_ids"] = arguments.pop(module.info.input).long()
    arguments.setdefault("attention_mask", torch.ones_like(prompt))
    settings = network.generation_config
    room = getattr(network.config, "max_position_embeddings", math.inf) - prompt.shape[1]
    count = max(min(settings.max_new_tokens or MAX_GENERATED_TOKENS, room), 1)
    with module.trainer.precision_plugin.predict_step_context():
        ids = network.generate(**arguments, max_new_tokens=count)[0, prompt.shape[1] :].tolist()
    if ids[-1] in listed(settings.eos_token_id):
        ids.pop()
    return ids if (text := data.reader.decode(ids)) is None else text.strip()


def on_device(module: LightningModule, batch: Batch) -> Batch:
    """Returns the batch cast and moved as a Trainer would do it, with the module's hooks."""
    batch = module.on_before_batch_transfer(module.trainer.precision_plugin.convert_input(batch), 0)
    batch = module.transfer_batch_to_device(batch, module.device, 0)
    return module.on_after_batch_transfer(batch, 0)
