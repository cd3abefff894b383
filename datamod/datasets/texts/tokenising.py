"""The work that no split changes, and that the cache can therefore keep."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from datamod.datasets.fields.ids import is_list
from datamod.datasets.fields.ready import contents, marks_in, require_single_samples, sheet_tokens
from datamod.datasets.fields.tokenising import in_chunks, tokenised
from datamod.datasets.fields.tokenizer import TextTokenizer
from datamod.datasets.fields.words import split_words
from datamod.datasets.tables import Sheet


def tokenise(
    sheet: Sheet,
    name: str,
    tokenizer: TextTokenizer | None,
    lowercase: bool,
    max_length: int | None,
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """`codes` are all tokens end to end: their ids, or else their places in `words`."""
    column, arrays = contents(sheet, name), {}
    meta: dict[str, Any]
    if is_list(column.type):
        marks = marks_in(sheet, with_loss=False)
        tokens = sheet_tokens(sheet, name, marks).cut(max_length)
        require_single_samples(tokens, sheet.where, "Setting")
        codes, lengths = tokens.ids, tokens.lengths
        meta = {"form": "ids", "empty": int(np.sum(lengths == 0))}
        meta |= {"marks": marks, "corrected": tokens.is_changed}
        meta |= {"lowest": int(codes.min(initial=1)), "highest": int(codes.max(initial=0))}
    else:
        meta = {"form": "pretrained" if tokenizer else "words"}
        meta["empty"] = pc.sum(pc.utf8_is_space(column).fill_null(True)).as_py()
        if tokenizer:
            with tokenizer.on_our_threads():
                runs = list(in_chunks(partial(tokenised, tokenizer), column, True))
            codes, lengths = map(np.concatenate, zip(*runs))
        else:
            codes, lengths, words = split_words(column, lowercase, max_length)
            arrays["words"] = np.frombuffer("\n".join(words).encode(), np.uint8)
    notes = list(sheet.notes)
    if meta["empty"]:
        notes.append(f"{meta['empty']:,} of {len(lengths):,} texts are empty.")
    if max_length is not None and (full := np.sum(lengths == max_length)):
        notes.append(f"{full:,} texts reach dataset.max_length={max_length}, and end there.")
    return arrays | {"codes": codes, "lengths": lengths}, meta | {"notes": notes}
