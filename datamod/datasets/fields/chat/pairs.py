"""Preference pairs: a chosen and a rejected answer to one prompt, in one sample."""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import takewhile
from os.path import commonprefix

import numpy as np

from datamod.aliases import Cell, Sample
from datamod.collate.padding_values import IGNORED
from datamod.datasets.fields.chat.answers import MARK, Written
from datamod.datasets.fields.chat.columns import SIDES, Columns
from datamod.datasets.fields.chat.errors import BadRow, Unsupported
from datamod.datasets.fields.chat.messages import ASSISTANT, Conversation, role_of
from datamod.datasets.fields.chat.records import Record, messages_in, read_conversation
from datamod.datasets.fields.chat.templates import PlainTemplate
from datamod.datasets.fields.chat.tokenising import CutRows, TrainedTokens, samples_of_blocks
from datamod.datasets.fields.chat.tokenizer import ChatTokenizer
from datamod.datasets.fields.chat.writing import Writer
from datamod.datasets.fields.traits import Panels, Piece
from datamod.datasets.samples import SampleColumn
from datamod.sources.ragged import Ragged

_BESIDE_TEXTS = ("input", "system", "history", "tools", "documents", "variables")
_AS_WRITTEN = "Pairs of whole texts are read as they are written, with no chat template."


def write_pair(
    record: Record,
    columns: Columns,
    drop: Collection[str],
    writer: Writer,
    tokenizer: ChatTokenizer,
) -> list[Written]:
    """Both sides as text, each with a span from the end of the prompt to its own end."""
    record = dict(record)
    cells = [record.pop(side, "") for side in SIDES]
    if not all(cells):
        return [Written("", [])] * 2
    chosen, rejected = map(messages_in, cells)
    if "prompt" not in columns and not (chosen or rejected):
        writer.notes += [] if _AS_WRITTEN in writer.notes else [_AS_WRITTEN]
        return _whole_texts(cells, record, columns, tokenizer.plain)
    if chosen and rejected:
        shared = [a for a, _ in takewhile(lambda both: both[0] == both[1], zip(chosen, rejected))]
        shared = shared[: min(len(chosen), len(rejected)) - 1]
        if "prompt" not in columns or _repeats(record.get("prompt"), shared, chosen):
            cells = [chosen[len(shared) :], rejected[len(shared) :]]
            if not shared or any(role_of(each[0]) != ASSISTANT for each in cells):
                raise _no_prompt(columns)
            record["prompt"] = shared
    if "prompt" not in columns and "prompt" not in record:
        raise _no_prompt(columns)
    written = []
    for side, cell in zip(SIDES, cells):
        own = {"prompt": columns[side]} | columns | {"completion": columns[side]}
        conversation = read_conversation(record | {"completion": cell}, own, drop)
        if any(conversation.muted) and any(conversation.trained):
            raise Unsupported(
                "A flag turns off the loss of a message, but a pair is compared as a whole.\n"
                "Remove the flag, or name it in dataset.drop."
            )
        text, spans = writer.write(conversation)
        written.append(Written(text, [(start, len(text)) for start, _ in spans[:1]]))
    return written


def _repeats(prompt: Cell, shared: list[Cell], chosen: list[Cell]) -> bool:
    """Whether the prompt's cell holds nothing but what two whole conversations have already."""
    if messages := messages_in(prompt):
        return bool(shared) and messages in (shared[: len(messages)], chosen)
    texts = [each.get("content", each.get("value")) for each in shared if role_of(each)]
    return bool(shared) and (prompt is None or prompt in texts)


def _whole_texts(
    texts: list[Cell], record: Record, columns: Columns, plain: PlainTemplate
) -> list[Written]:
    """Writes a pair of plain texts, with no template. Their common start is the prompt."""
    if not all(isinstance(text, str) for text in texts):
        raise BadRow(f"{columns['chosen']} holds neither a text nor messages.\nGive it one.")
    if part := next((part for part in _BESIDE_TEXTS if record.get(part)), None):
        raise Unsupported(
            f"The pair is two whole texts, which have no place for {columns[part]}.\n"
            f"Name the prompts with dataset.prompt, or set dataset.drop={columns[part]}."
        )
    prompt = commonprefix(texts)[: min(map(len, texts)) - 1].removesuffix(" ")  # noqa: RUF071
    if not prompt.strip():
        raise _no_prompt(columns)
    start, end = plain.text(Conversation([{"content": MARK}, {"content": ""}])).split(MARK)
    question = {"content": prompt.removeprefix(start)}
    answers = [{"content": text[len(prompt) :].removesuffix(end)} for text in texts]
    return [plain.write(Conversation([question, answer])) for answer in answers]


def _no_prompt(columns: Columns) -> BadRow:
    return BadRow(
        f"{columns['chosen']} and {columns['rejected']} are not two answers to one prompt.\n"
        "Begin both with the same prompt, or name its column with dataset.prompt."
    )


def samples_of_pairs(given: Iterable[TrainedTokens], max_length: int | None) -> CutRows:
    """The pairs' arrays, from rows in which chosen and rejected sides alternate."""
    ids, is_trained, lengths = map(np.concatenate, zip(*given))
    ends = lengths.cumsum().tolist()
    for start, middle, end in zip([0, *ends[1::2]], ends[::2], ends[1::2]):
        chosen, rejected = is_trained[start:middle], is_trained[middle:end]
        if chosen.any() and rejected.any():
            # The prompt's end may merge into a token on one side only, so align the scored starts.
            first = min(chosen.argmax(), rejected.argmax())
            differ = np.flatnonzero(ids[start : start + first] != ids[middle : middle + first])
            first = differ.min(initial=first)
            chosen[first:] = rejected[first:] = True
    sides = samples_of_blocks([TrainedTokens(ids, is_trained, lengths)], max_length)
    kept = sides.arrays["lengths"].reshape(-1, 2)
    is_chosen = np.tile([True, False], len(kept)).repeat(kept.ravel())
    arrays = {"lengths": kept.max(axis=1)}
    for side, places, own in zip(SIDES, (is_chosen, ~is_chosen), kept.T):
        arrays[f"{side}_lengths"] = own.copy()
        arrays |= {f"{side}_{name}": sides.arrays[name][places] for name in ("input_ids", "labels")}
    untrained, cut_off = np.unique(sides.untrained // 2), np.unique(sides.cut_to_nothing // 2)
    sides.counts["cut_rows"] = int((lengths.reshape(-1, 2) > kept).any(axis=1).sum())
    sides.counts["cut_to_no_target"] = len(cut_off)
    return CutRows(arrays, sides.counts, sides.longest, untrained, cut_off)


def pair_values(arrays: Mapping[str, np.ndarray]) -> dict[str, SampleColumn]:
    """The samples' columns. No name is input_ids or labels, so a plain loss cannot use them."""
    return {
        f"{side}_{name}": Ragged.from_flat(arrays[f"{side}_{name}"], arrays[f"{side}_lengths"])
        for side in SIDES
        for name in ("input_ids", "labels")
    }


def pair_panels(sample: Mapping[str, Sample], decode: Callable[[list[int]], str]) -> Panels:
    """The prompt once, and what is scored of each side."""
    panels = {}
    for side in SIDES:
        ids = np.asarray(sample[f"{side}_input_ids"])
        prompt = decode(ids[np.asarray(sample[f"{side}_labels"]) == IGNORED].tolist())
        panels["prompt"] = [Piece(prompt)]
        panels[side] = [Piece(decode(ids.tolist())[len(prompt) :], is_trained=True)]
    return panels
