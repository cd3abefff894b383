"""Counts a language model's tokens: those trained on, and those lost to truncation and padding."""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from datamod.aliases import Sample
from datamod.collate.padding_values import IGNORED
from datamod.inspection.findings import Facts
from datamod.inspection.hashing import as_array
from datamod.inspection.inspected import READ_SAMPLES, Inspected, blocks
from datamod.pipeline.data.dataset import SplitData
from datamod.randomness.permutations import permutation

_COSTLY = 0.05  # truncating or padding a larger share of the tokens gets a remark
_REPEATS = re.compile(r"(<[^<>]{1,40}>)\1{7,}")  # of a special token, such as an image's
_SHOWN_RUNS, _SHOWN_CHARACTERS = 12, 600


class Excerpt(NamedTuple):
    """One training row as text."""

    title: str
    runs: list[tuple[str, bool]]  # pieces of text, each with whether it is trained on


def describe_tokens(inspected: Inspected) -> Facts | None:
    """Returns the token counts, or None unless the labels are tokens.

    `trained` is the share of the tokens, without padding, that are trained on.
    """
    data, log = inspected.data, inspected.log
    if data.is_stream or (label := _token_labels(data.regrouped)) is None:
        return None
    groups, cuts = data.regrouped.groups, data.reader.truncation
    packing = groups.counts if groups and groups.what == "packs" else None
    if cuts and cuts["cut_targets"] > _COSTLY * cuts["targets"]:
        lost = cuts["cut_targets"] / cuts["targets"]
        log.remark(
            "truncated",
            f"Truncation takes {lost:.0%} of the tokens to train on.",
            "Raise dataset.max_length.",
        )
    if packing and packing["train"]["waste"] > _COSTLY:
        log.remark(
            "padding",
            f"{packing['train']['waste']:.0%} of the training packs is padding.",
            "Raise dataset.pack, so that more samples fit together.",
        )
    splits = {split: _count(inspected, split, label) for split in inspected.splits}
    if "rejected_labels" in data.fields:  # the rejected answers of preference pairs
        for split, chosen in splits.items():
            both = chosen, _count(inspected, split, "rejected_labels")
            tokens = sum(side["tokens"] for side in both)
            trained = sum(side["tokens"] * side["trained"] for side in both)
            splits[split] = {"tokens": tokens, "trained": _share(trained, tokens)}
    if packing and (lost := packing["train"]["dropped_targets"]):
        share = lost / (lost + splits["train"]["tokens"] * splits["train"]["trained"])
        if share > _COSTLY:
            said = f"Truncation to a pack takes {share:.0%} of the tokens to train on."
            log.remark("truncated", said, "Raise dataset.pack.")
    return {"splits": splits, "truncation": cuts and dict(cuts), "packing": packing}


def _token_labels(data: SplitData) -> str | None:
    name = data.field_name("target")
    return name if name and data.fields[name].kind == "token_labels" else None


def _count(inspected: Inspected, split: str, label: str) -> Facts:
    drawn, rows = inspected.data.regrouped, inspected.factory.numbers(split)
    column = inspected.columns.get(label) if drawn is inspected.data else None
    if column is not None and column.lengths and inspected.factory.stages(split).sample is None:
        tokens = int(column.lengths()[rows].sum())
        taken = (column.take(block).values for block in blocks(rows, column.row_bytes))
        return {"tokens": tokens, "trained": _share(sum(map(_trained, taken)), tokens)}
    order = permutation(len(rows), 0)[:READ_SAMPLES]
    read = inspected.samples(inspected.factory.view(split), order, READ_SAMPLES, 2.0)
    counted = [(at, _trained(sample[label]), len(sample[label])) for at, sample in read]
    positions, trained, lengths = np.array(counted, np.int64).reshape(-1, 3).T
    if len(positions) < len(rows):
        why = f"Partial: counted in {len(positions):,} of {split}'s {len(rows):,} rows."
        inspected.log.gap("tokens trained on", why)
    total = round(lengths.mean() * len(rows))
    if drawn.groups:  # the samples are packs or windows, whose lengths include padding
        lengths, total = drawn.groups.tokens[rows[positions]], drawn.groups.tokens[rows].sum()
    return {"tokens": total, "trained": _share(trained.sum(), lengths.sum())}


def _trained(labels: Sample) -> int:
    return int(np.sum(as_array(labels) != IGNORED))


def _share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def decode_a_row(inspected: Inspected) -> Excerpt | None:
    """Returns the first training row as text, before any packing; None without token labels.

    In a mixture the row comes from the first dataset that has token labels.
    """
    whole = inspected.data
    parts = whole.members or {"": whole}
    name = next((name for name, part in parts.items() if _token_labels(part)), None)
    if whole.is_stream or name is None:
        return None
    data = parts[name]
    label, row = _token_labels(data), int(data.rows["train"][0])
    with inspected.borrowed():
        sample = data.dataset[row]
    runs = decoded_runs(data, sample[data.field_name("input")], sample[label])
    if "rejected_labels" in data.fields:
        rejected = decoded_runs(data, sample["rejected_input_ids"], sample["rejected_labels"])
        runs = [("Chosen:\n", False), *runs, ("\n\nRejected:\n", False), *rejected]
    return Excerpt(f"Sample {row:,}" + (name and f" of {name}"), runs)


def decoded_runs(data: SplitData, tokens: Sample, labels: Sample) -> list[tuple[str, bool]]:
    """Decodes the tokens as runs of text, each with whether it is trained on."""
    ids, is_trained = as_array(tokens).tolist(), as_array(labels) != IGNORED
    cuts = [0, *(np.flatnonzero(np.diff(is_trained)) + 1).tolist(), len(ids)]
    shown = cuts[: _SHOWN_RUNS + 1]
    # Decode from the start each time, since a token's text may depend on those before it.
    texts = [data.reader.decode(ids[:end]) or "".join(f"{n} " for n in ids[:end]) for end in shown]
    runs = [
        (shortened(after[len(before) :]), bool(is_trained[start : start + 1].any()))
        for start, (before, after) in zip(shown, pairwise(texts))
    ]
    if shown != cuts:
        runs.append((f" … ({len(ids) - shown[-1]:,} more tokens)", False))
    return runs


def shortened(text: str) -> str:
    """Collapses long repeats of a special token, and cuts the middle out of a long text."""
    text = _REPEATS.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1]):,}", text)
    half, left_out = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    if left_out < 40:
        return text
    return f"{text[:half]} … ({left_out:,} more characters) … {text[-half:]}"
