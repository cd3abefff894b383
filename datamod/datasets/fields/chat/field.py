"""The field `chat`: `input_ids`, and `labels` that leave out all but the answers."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from datamod.aliases import Sample, State
from datamod.collate.padding_values import IGNORED
from datamod.config.schema.files.chat import ChatKeys, ChatOptions
from datamod.datasets.cache import Draft, Entry
from datamod.datasets.column_names import listed
from datamod.datasets.fields.base import FieldContext, ParsedField
from datamod.datasets.fields.chat.answers import Written
from datamod.datasets.fields.chat.columns import (
    SIDES,
    TEXTS,
    Columns,
    choose_columns,
    is_verdict,
    leaves,
    roles,
)
from datamod.datasets.fields.chat.pairs import (
    pair_panels,
    pair_values,
    samples_of_pairs,
    write_pair,
)
from datamod.datasets.fields.chat.records import (
    Record,
    read_conversation,
    require_no_lists,
)
from datamod.datasets.fields.chat.screen import Screen, cells_of
from datamod.datasets.fields.chat.tokenising import (
    CutRows,
    TrainedTokens,
    blocks,
    samples_of_blocks,
)
from datamod.datasets.fields.chat.tokenizer import ChatTokenizer
from datamod.datasets.fields.chat.writing import Writer
from datamod.datasets.fields.tokens.ready import (
    LOSS_ROLES,
    marks_in,
    require_single_samples,
    role_of,
    sheet_tokens,
)
from datamod.datasets.fields.tokens.tokenizer import portable, saved_path
from datamod.datasets.fields.traits import Panels
from datamod.datasets.reader import FieldSpec, Kind
from datamod.datasets.rows.base import Unusable
from datamod.datasets.samples import SampleColumn
from datamod.datasets.tables import Sheet
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.ragged import Ragged
from datamod.system.progress import progress_bar

VERSION = 5  # of the arrays that `parse` gives; part of the cache key
_LOCATED = ("tokenizer", "template")
_SPOKEN = ("history", "messages", "prompt", "input", "completion", *SIDES, "input_ids")
_OWN_KEYS = {key: key for key in ChatOptions.proposing}
_COUNTED = {
    "trimmed": "have their own start or end token, which is not written twice.",
    "with_specials": "spell out a special token, which is read as that token.",
}


class ChatField(ParsedField[ChatKeys]):
    """Tokenises conversations, or reads their ready (pre-tokenised) ids.

    It goes through all rows when it is opened, to find those that have no token to train on.
    """

    is_marked = True

    def __init__(self, options: ChatKeys, context: FieldContext) -> None:
        super().__init__(options, context)
        self._keys = replace(options, tokenizer=options.tokenizer or options.processor)
        self._limit, self._limit_key = self._choose_limit()
        with context.own_keys(_OWN_KEYS):
            self._tokenizer = self.rows.once(f"{self.name}.tokenizer", self._open_tokenizer)
            self._parts, self._marks = self._choose_columns()
        self.are_conversations = "input_ids" not in self._parts
        self._are_pairs = "rejected" in self._parts
        self._check_keys()
        read = dict.fromkeys([*self._parts.values(), *self._marks])
        self.columns = [leaf for name in read for leaf in leaves(self.rows.names.names, name)]
        with context.own_keys(_OWN_KEYS):
            self._scan = self.rows.remember("chat", {"chat": self.identity}, self._scanned)
        self._take_scan()

    def wanted(self) -> list[str]:
        """No columns, because `choose_columns` finds them."""
        return []

    @property
    def spoken_columns(self) -> list[str]:
        """The columns with the turns or their ids, but not a system prompt, tools or flags."""
        names = (self._parts[part] for part in _SPOKEN if part in self._parts)
        return [leaf for name in names for leaf in leaves(self.rows.names.names, name)]

    @property
    def identity(self) -> object:
        options, context = self.options, self.context
        keys = [options.train_on, self._limit, options.drop, options.template_drops]
        digest = self._tokenizer and self._tokenizer.digest
        return [VERSION, self._parts, self._marks, keys, digest, context.run.skips, context.packs]

    def parse(self, cells: Sheet) -> Entry:
        """The rows' tokens end to end, and under `reasons` why each row is left out, if it is."""
        parts = dict(self._parts)
        for part in parts.keys() & (TEXTS + SIDES if self._are_pairs else TEXTS):
            cells.require_in_all_parts(parts[part])
        if "label" in parts and not is_verdict(parts["label"], cells_of(cells, parts["label"])):
            del parts["label"]
        marks = [name for name in marks_in(cells) if name in self._marks] if self._marks else []
        parts = {part: name for part, name in parts.items() if name not in marks}
        screen = Screen(cells, parts, self.context.run.skips)
        if self.are_conversations:
            samples, breaks = self._conversations(screen), np.empty(0, np.int64)
        else:
            block, marks, breaks = self._ready(screen, marks)
            samples = samples_of_blocks([block], self._limit)
        screen.leave_out(samples.untrained, "have no answer to train on")
        screen.leave_out(samples.cut_to_nothing, "are cut before their first answer")
        meta = {
            "reasons": list(screen.reasons),
            "used": parts | dict(zip(marks, marks)),
            "counts": {**samples.counts, **screen.counts},
            "notes": screen.notes,
            "fault": screen.fault,
            "longest": samples.longest,
        }
        return Entry(samples.arrays | {"breaks": breaks, "reasons": screen.codes}, meta)

    def observe(self, train: Indices) -> State:
        if (tokenizer := self._tokenizer) is None:
            return {"vocab_size": self._scan.meta["highest"] + 1, "pad_id": 0}
        return tokenizer.facts | {key: portable(self._located(key)) for key in _LOCATED}

    def fit(self, observed: Sequence[State]) -> State:
        """The state. The parts of a mixture may have different templates, but one vocabulary."""
        known = [each for each in observed if "tokenizer" in each]
        if len({each["fingerprint"] for each in known}) > 1:
            names = " and ".join(dict.fromkeys(each["tokenizer"] for each in known))
            raise ConfigError(
                f"The parts of a mixture must be of one kind, but they have the tokenizers {names}."
                "\nSet one for all parts."
            )
        state = known[0] if known else max(observed, key=lambda each: each["vocab_size"])
        pooled = ("templates", "tool_templates") if known else ()
        return state | {key: sorted({n for each in known for n in each[key]}) for key in pooled}

    def encode(self, parsed: Entry, state: State) -> dict[str, SampleColumn]:
        arrays = parsed.arrays
        if self._are_pairs:
            return pair_values(arrays)
        return {n: Ragged.from_flat(arrays[n], arrays["lengths"]) for n in ("input_ids", "labels")}

    def specs(self, state: State) -> dict[str, FieldSpec]:
        codes = (state["vocab_size"],)
        specs = {
            "input_ids": FieldSpec("other", Kind.TOKENS, (None,), state["pad_id"], codes),
            "labels": FieldSpec("target", Kind.TOKEN_LABELS, (None,), IGNORED),
        }
        if self._are_pairs:
            return {f"{side}_{name}": spec for side in SIDES for name, spec in specs.items()}
        return specs

    def lengths(self) -> Indices:
        return np.asarray(self._scan.arrays["lengths"])

    def decode(self, ids: list[int], state: State) -> str | None:
        return self._tokenizer.decode(ids) if self._tokenizer else None

    def show(self, row: int, sample: Mapping[str, Sample], state: State) -> Panels:
        if self._are_pairs and self._tokenizer:
            return pair_panels(sample, self._tokenizer.decode)
        return {}

    def _located(self, key: str) -> Any:
        """The path that the key gives, or the checkpoint's if that run was in another folder."""
        name = getattr(self._keys, key)
        return name and saved_path(name, (self.context.saved or {}).get(key))

    def _open_tokenizer(self) -> ChatTokenizer | None:
        if self.options.tokenizer is None:
            return None
        name, template = map(self._located, _LOCATED)
        tokenizer = ChatTokenizer(name, template, self.options.template_args)
        tokenizer.require_as_trained(self.context.saved or {})
        return tokenizer

    def _choose_columns(self) -> tuple[Columns, list[str]]:
        return choose_columns(self._keys, self.context)

    def _choose_limit(self) -> tuple[int | None, str]:
        """The most tokens in a row, and the key that says so."""
        return self.options.max_length, self.context.key("max_length")

    def _check_keys(self) -> None:
        key = self.context.key
        if self._are_pairs and (self.context.packs or self.options.train_on != "answers"):
            name = "dataset.pack" if self.context.packs else key("train_on")
            raise ConfigError(
                f"{name} is not for preference pairs, whose sides are compared as a whole.\n"
                f"Remove it, or set {key('completion')}={self._parts['chosen']} to train on the "
                "chosen answers alone."
            )
        if not self.are_conversations:
            for name in ("template", "template_args", "template_drops"):
                if getattr(self.options, name):
                    raise ConfigError(f"{key(name)} has no effect on ready input_ids.\nRemove it.")
        elif self._tokenizer is None:
            raise ConfigError(
                "The rows hold text, so the chat needs a tokenizer.\n"
                f"Set {key('tokenizer')} to the name or the folder of the model."
            )
        elif self.rows.names.get("input_ids"):
            self.notes.append(f"The column input_ids is not used, as {key('tokenizer')} is set.")

    def _conversations(self, screen: Screen) -> CutRows:
        samples_of = samples_of_pairs if self._are_pairs else samples_of_blocks
        return samples_of(self._tokenised(screen), self._limit)

    def _tokenised(self, screen: Screen) -> Iterator[TrainedTokens]:
        assert self._tokenizer is not None
        tokenizer, drop = self._tokenizer, listed(self.options.drop)
        writer = self._writer(tokenizer)

        def write(record: Record) -> list[Written]:
            if self._are_pairs:
                return write_pair(record, screen.parts, drop, writer, tokenizer)
            return [writer.write(read_conversation(record, screen.parts, drop))]

        blank = [Written("", [])] * (2 if self._are_pairs else 1)
        texts = chain.from_iterable(each or blank for each in screen.read(write))
        total = len(screen.cells) * len(blank)
        bar = progress_bar("Tokenising", total) if self.rows.is_held else None
        with bar or nullcontext(lambda count: None) as advance:
            for block in blocks(texts, tokenizer.encode, tokenizer.added):
                yield block
                advance(len(block.lengths))
        screen.notes += writer.notes
        screen.counts += writer.counts

    def _writer(self, tokenizer: ChatTokenizer) -> Writer:
        make = partial(tokenizer.writer, self.options.train_on, listed(self.options.template_drops))
        if not self.rows.is_held:  # a block is parsed apart from its rows
            return make()
        writer = self.rows.once(f"{self.name}.writer", make)
        writer.asks = self.rows.is_request
        return writer

    def _ready(self, screen: Screen, marks: list[str]) -> tuple[TrainedTokens, list[str], Indices]:
        """The tokens, the columns that mark them, and where further samples begin within rows."""
        train_on, cells = self.options.train_on, screen.cells
        marks = [each for each in marks if train_on == "answers" or not _marks_loss(each)]
        tokens = sheet_tokens(cells, self._parts["input_ids"], marks)
        if train_on != "all" and tokens.labels is None:
            key = self.context.key("train_on")
            raise ConfigError(
                f"{key}={train_on}, but ready input_ids do not show which tokens those are.\nUse "
                f"train_on=answers with a column labels that holds {IGNORED} where there is no "
                f"loss, or set {key}=all."
            )
        if not self.context.packs:
            require_single_samples(tokens, cells.where)
        list(screen.read(require_no_lists))
        is_trained = ~tokens.is_break & (screen.codes == 0).repeat(tokens.lengths)
        if tokens.labels is not None:
            is_trained &= tokens.labels != IGNORED
        breaks = tokens.cut(self.options.max_length).breaks
        masks_changed = sum(map(_marks_loss, marks)) > 1 and tokens.is_changed
        screen.counts["corrected"] += len(breaks) + masks_changed
        return TrainedTokens(tokens.ids, is_trained, tokens.lengths), marks, breaks

    def _scanned(self, draft: Draft) -> dict[str, Any]:
        """Saves each row's length and why it is left out, and returns statistics of all rows."""
        found: dict[str, Any] = {"used": {}, "notes": [], "fault": None, "highest": 0, "longest": 0}
        reasons, counts = {"": 0}, Counter[str]()
        for _, _, parsed in self.rows.outlined(self):
            arrays, meta = parsed.arrays, parsed.meta
            codes = [reasons.setdefault(each, len(reasons)) for each in meta["reasons"]]
            draft.append("reasons", np.array(codes, np.int8)[arrays["reasons"]])
            draft.append("lengths", np.asarray(arrays["lengths"]))
            counts.update(meta["counts"])
            found["used"] |= meta["used"]
            found["notes"] = list(dict.fromkeys([*found["notes"], *meta["notes"]]))
            found["fault"] = found["fault"] or meta["fault"]
            for name in filter(lambda name: name.endswith("input_ids"), arrays):
                found["highest"] = int(arrays[name].max(initial=found["highest"]))
            found["longest"] = max(found["longest"], meta["longest"])
        return found | {"reasons": list(reasons), "counts": counts}

    def _take_scan(self) -> None:
        meta, codes, key = self._scan.meta, self._scan.arrays["reasons"], self.context.key
        counts, size, limit = Counter(meta["counts"]), self.rows.size, self._limit
        if self._tokenizer and meta["highest"] >= self._tokenizer.vocab_size:
            raise ConfigError(
                f"The data has the token id {meta['highest']}, but {key('tokenizer')} knows "
                f"{self._tokenizer.vocab_size} ids.\nGive the tokenizer that made the input_ids."
            )
        self.corrected = counts["corrected"] > 0
        self.targets, self.left_out = roles(meta["used"], self.columns)
        cuts = {name: n for name, n in counts.items() if name not in ("corrected", *_COUNTED)}
        self.truncation = {"max_length": limit, "rows": size, **cuts} if limit else None
        self.unusable = [
            Unusable(np.flatnonzero(codes == code), reason)
            for code, reason in enumerate(meta["reasons"])
            if reason and code in codes
        ]
        self.notes += meta["notes"]
        if fault := meta["fault"]:
            self.notes.append(f"The first malformed row is {fault}")
        for name, what in _COUNTED.items():
            self.notes += [f"{counts[name]:,} rows {what}"] if counts[name] else []
        if counts["cut_rows"]:
            self.notes.append(
                f"{self._limit_key}={limit} cuts {counts['cut_rows']:,} of {size:,} rows, and "
                f"{counts['cut_targets'] / max(counts['targets'], 1):.1%} of the tokens to train "
                f"on. The longest row has {meta['longest']:,} tokens."
            )
        if self.rows.is_request:
            self._require_whole_prompts(np.flatnonzero(codes))
        elif codes.all():
            losses = [f"{len(each.rows):,} {each.reason}." for each in self.unusable]
            raise ConfigError(
                f"No row of the chat has a token to train on. {' '.join([*losses, *self.notes])}\n"
                f"Mend the rows, raise {self._limit_key}, or set {key('train_on')}=all."
            )

    def _require_whole_prompts(self, rows: Indices) -> None:
        """Refuses a request whose prompt is turned off or cut. These `rows` have no answer."""
        for row, length in zip(rows.tolist(), self.lengths()[rows].tolist()):
            if not 0 < length < (self._limit or np.inf):
                raise ConfigError(
                    f"The prompt of {self.rows.where(row)} is turned off by a flag, or leaves no "
                    f"room for an answer under {self._limit_key}={self._limit}.\nShorten it."
                )


def _marks_loss(name: str) -> bool:
    return role_of(name) in LOSS_ROLES
