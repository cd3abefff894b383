"""The work that no split changes, and that the cache can therefore keep."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from datamod.datasets.tables import Sheet
from datamod.datasets.texts.ids import flat_ids, is_list
from datamod.datasets.texts.pretrained import Pretrained
from datamod.datasets.texts.reading import contents
from datamod.datasets.texts.words import split_words
from datamod.sources.ragged import spans


def tokenise(
    sheet: Sheet, name: str, tokenizer: Pretrained | None, lowercase: bool, max_length: int | None
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """`codes` are all tokens end to end: their ids, or else their places in `words`."""
    column, arrays = contents(sheet, name), {}
    meta: dict[str, Any]
    if is_list(column.type):
        codes, lengths = flat_ids(name, column, sheet.where)
        if max_length is not None:
            starts, lengths = lengths.cumsum() - lengths, np.minimum(lengths, max_length)
            codes = codes[spans(starts, lengths)]
        meta = {"form": "ids", "empty": int(np.sum(lengths == 0))}
        meta |= {"lowest": int(codes.min(initial=1)), "highest": int(codes.max(initial=0))}
    else:
        meta = {"form": "pretrained" if tokenizer else "words"}
        meta["empty"] = pc.sum(pc.utf8_is_space(column).fill_null(True)).as_py()
        if tokenizer:
            codes, lengths = tokenizer.encode(column)
        else:
            codes, lengths, words = split_words(column, lowercase, max_length)
            arrays["words"] = np.frombuffer("\n".join(words).encode(), np.uint8)
    notes = list(sheet.notes)
    if meta["empty"]:
        notes.append(f"{meta['empty']:,} of {len(lengths):,} texts are empty.")
    if max_length is not None and (full := np.sum(lengths == max_length)):
        notes.append(f"{full:,} texts reach dataset.max_length={max_length}, and end there.")
    return arrays | {"codes": codes, "lengths": lengths}, meta | {"notes": notes}
