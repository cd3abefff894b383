"""Predictions that are no row of numbers: a tag for each word, or a text."""

from itertools import chain
from typing import Any

import numpy as np

from datamod.config.info import Info
from datamod.datasets.composed import ComposedReader
from datamod.datasets.fields.tokens.tags import TaggedField
from datamod.datasets.fields.tokens.tokenizer import TextTokenizer
from datamod.pipeline.data.dataset import SplitData


def predicted_tags(outputs: list[Any], rows: np.ndarray, info: Info, data: SplitData) -> list[Any]:
    """Each row's list of tags, from a class for each token. A word that is cut has None."""
    readers = [part.reader for part in data.members.values() or [data]]
    fields = [each.first(TaggedField) for each in readers if isinstance(each, ComposedReader)]
    starts = list(chain(*(field.word_starts() for field in fields if field)))
    classes, cells = info.classes or [], []
    for codes, row in zip(outputs, rows):
        places = starts[row].tolist() if starts else range(len(codes))
        tags = [classes[codes[place]] if 0 <= place < len(codes) else None for place in places]
        cells.append(tags)
    return cells


def predicted_texts(outputs: list[Any], data: SplitData) -> list[str]:
    """From each row's ids, with the tokenizer that the targets were trained with."""
    part = next(iter(data.members.values()), data)
    tokenizer = TextTokenizer(part.fitted["fields"]["labels"]["state"]["tokenizer"], None)
    return [tokenizer.decode(ids, skips_special=True).strip() for ids in outputs]
