"""The field `text`: token ids from a tokenizer, from a vocabulary of words, or stored ("ready")."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.aliases import Sample, State
from datamod.collate.padding_values import IGNORED
from datamod.config.schema.base import Location
from datamod.config.schema.files.texts import TextKeys
from datamod.datasets.cache import Draft, Entry
from datamod.datasets.fields.base import FieldContext, ParsedField
from datamod.datasets.fields.tokens import ids, words
from datamod.datasets.fields.tokens.forms import FORMS, check_form, mark_columns, require_support
from datamod.datasets.fields.tokens.ready import (
    LOSS_ROLES,
    contents,
    marks_in,
    require_single_samples,
    role_of,
    sheet_tokens,
)
from datamod.datasets.fields.tokens.tokenising import (
    are_filled,
    in_chunks,
    in_runs,
    text_sizes,
    tokenised,
)
from datamod.datasets.fields.tokens.tokenizer import (
    TextTokenizer,
    conventions_of,
    keep_loaded,
    one_tokenizer,
    portable,
    saved_path,
    shared_tokenizer,
)
from datamod.datasets.fields.traits import Panels, Piece
from datamod.datasets.reader import FieldSpec
from datamod.datasets.rows.base import Unusable, marks_of
from datamod.datasets.samples import SampleColumn
from datamod.datasets.tables import Sheet
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.indices import Indices, rows_digest
from datamod.sources.ragged import Ragged

# Tokenizer settings that only transformers knows, and that a checkpoint keeps.
_CONVENTIONS = ("takes_types", "pad_type", "padding_side", "cuts_left")


class Observed(NamedTuple):
    """What one dataset's field has seen."""

    form: str
    counts: Counter[str]  # of the training rows' words
    facts: State  # a tokenizer's state, or the lowest and highest of ready ids


class TextField(ParsedField[TextKeys]):
    """Turns a column of texts, or of ready ids, into token ids.

    Its `form` is a key of `FORMS`. `parse` gives all tokens end to end as `codes`. Those are ids,
    except for words, where they index the block's own `words` until the vocabulary is fitted.
    """

    truncation = None
    are_conversations = False
    _takes_types = _keeps_types = False  # it gives token_type_ids; it stores them (not all 0)

    def __init__(self, options: TextKeys, context: FieldContext) -> None:
        super().__init__(options, context)
        self._end_id: int | None = None
        self._digest: str | None = None
        self._own_tokenizer: TextTokenizer | None = None
        self._conventions: State = {}  # see `_CONVENTIONS`; only for targets and model inputs
        self._is_pair = options.columns is not None
        tokenizer = self._named_tokenizer()
        require_support(options, context, has_tokenizer=tokenizer is not None)
        if tokenizer is None:
            self.columns += mark_columns(options, context, self.columns)
            self.form = self._scan.meta["form"] or "words"  # a request's texts may all be empty
        else:
            self.columns += self._further_columns()
            self._open_tokenizer(tokenizer)
            self.form = "pretrained"
        check_form(self.form, options, context, self.columns[0], self._end_id is not None)
        self.learns_inputs = self.form == "words"
        self.is_marked = False
        if options.target:
            self.targets = self.columns
        if self.form != "pretrained" or self.rows.is_held or self.targets:
            self._take_scan(self._scan)
        is_padded_blindly = not (context.packs or self.targets or self._gives_mask)
        if is_padded_blindly and self.form != "words":
            self.notes += ids.padding_notes(context.saved or self.fit([self.observe(np.arange(0))]))

    @property
    def identity(self) -> object:
        options = self.options
        cutting: list[object] = [options.lowercase, options.max_length, options.keep_padding]
        cutting += [options.prefix, options.target, options.tags, self._keeps_types]
        return ["text", 1, self.columns, cutting, self._digest, self._end_id, self.context.packs]

    def parse(self, cells: Sheet) -> Entry:
        name, max_length = self.columns[0], self.options.max_length
        if self._is_pair or self._keeps_types or self.options.target or self.options.prefix:
            return self._parse_inputs(cells)
        cells.require_in_all_parts(name)
        column = contents(cells, name)
        if ids.is_list(column.type):
            return self._parse_ready(cells)
        is_blank = pc.utf8_is_space(column).fill_null(True)
        meta = {"empty": pc.sum(is_blank).as_py() or 0, "missing": column.null_count}
        if self._digest is not None:
            work = partial(tokenised, tokenizer := self._tokenizer, end_id=self._end_id)
            with tokenizer.on_our_threads():
                runs = list(in_chunks(work, column, self.rows.is_held))
            codes, lengths = map(np.concatenate, zip(*runs))
            return Entry({"codes": codes.astype(np.int32, copy=False), "lengths": lengths}, meta)
        if column.null_count == len(column):  # an all-empty block does not reveal the form
            lengths = np.zeros(len(column), np.int64)
            return Entry({"codes": np.empty(0, np.int32), "lengths": lengths}, meta)
        lowercase, is_held = self.options.lowercase, self.rows.is_held
        codes, lengths, found = words.split_words(column, lowercase, max_length, is_held)
        spelled = np.frombuffer("\n".join(found).encode(), np.uint8)
        arrays = {"codes": codes, "lengths": lengths, "words": spelled}
        return Entry(arrays, meta | {"form": "words"})

    def observe(self, train: Indices) -> Observed:
        def count(draft: Draft | None = None) -> dict[str, Any]:
            return self.rows.tallied(self, words.WordCounts, partial(marks_of, train)).entry().meta

        counts: Counter[str] = Counter()
        if self.form == "words" and self.rows.is_held:
            counts.update(count()["counts"])
        elif self.form == "words":
            settings = {"of": self.identity, "rows": rows_digest(train)}
            counts.update(self.rows.remember("words", settings, count).meta["counts"])
        return Observed(self.form, counts, self._facts if self._digest else self._scan.meta)

    def fit(self, observed: Sequence[Observed]) -> State:
        options, forms = self.options, sorted({each.form for each in observed})
        if forms == ["words"]:
            counts = sum((each.counts for each in observed), Counter[str]())
            state = words.fit_vocabulary(
                counts, options.vocab_size, options.min_count, self.context.key
            )
        elif "words" in forms:
            raise ConfigError(
                f"The parts of a mixture must be of one kind, but some have {FORMS['words'][0]} "
                f"and some {FORMS[forms[0]][0]}.\nGive them all one tokenizer."
            )
        elif "pretrained" in forms:
            state = one_tokenizer([each.facts for each in observed if each.form == "pretrained"])
        else:
            lowest = min(each.facts["lowest"] for each in observed)
            highest = max(each.facts["highest"] for each in observed)
            state = ids.id_facts(lowest, highest, options.vocab_size)
        return state | self._conventions | self._model_inputs()

    def values(self, state: State) -> dict[str, SampleColumn]:
        if self.form == "ids":
            is_restored = self.context.saved is not None
            ids.require_within(self._scan.meta["highest"], state["vocab_size"], is_restored)
        return dict(self.rows.encoded(self, state))

    def encode(self, parsed: Entry, state: State) -> dict[str, SampleColumn]:
        codes, lengths = self._ids(parsed, state)
        values = {self.name: codes}
        if self._gives_labels:
            values["labels"] = self._labels(parsed)
        for name in state.get("model_inputs", ()):
            values[name] = np.full(len(codes), name == "attention_mask", np.int64)
        if "token_type_ids" in values and "types" in parsed.arrays:
            values["token_type_ids"] = parsed.arrays["types"]
        if len(values) > 1 or self.options.keep_padding or self.targets:  # a loss needs int64
            values = {name: each.astype(np.int64, copy=False) for name, each in values.items()}
        return {name: Ragged.from_flat(each, lengths) for name, each in values.items()}

    def specs(self, state: State) -> dict[str, FieldSpec]:
        pad_id = state["pad_id"]
        if "model_inputs" in state:  # any id will do under an attention mask
            pad_id = pad_id or 0
        specs = {self.name: FieldSpec("other", "tokens", (None,), pad_id, (state["vocab_size"],))}
        if self.options.target:
            specs[self.name] = specs[self.name]._replace(role="target", pad=IGNORED)
        if self._gives_labels:
            specs["labels"] = FieldSpec("target", "token_labels", (None,), IGNORED)
        for name in state.get("model_inputs", ()):
            pad = state.get("pad_type", 0) if name == "token_type_ids" else 0
            specs[name] = FieldSpec("other", "token_mask", (None,), pad)
        return specs

    def summary(self, state: State, parts: Parts) -> list[dict[str, Any]]:
        if not self.rows.is_held:
            return []
        unseen, unknown_id = {}, state.get("unknown_id")
        for part, rows in parts.items():
            ((start, stop, parsed),) = self.rows.parsed(self)
            is_chosen = marks_of(rows, start, stop).astype(bool).repeat(parsed.arrays["lengths"])
            if is_chosen.any():
                unseen[part] = float(np.mean(self._ids(parsed, state)[0][is_chosen] == unknown_id))
        origin = {"words": "the training rows", "ids": "the file"}.get(self.form)
        name = " + ".join(self.columns[: 1 + self._is_pair])
        line = {"name": name, "kind": "text", "missing": self._scan.meta["empty"]}
        fitted = f"{state['vocab_size']:,} token ids, from {origin or state['tokenizer']}"
        return [line | {"unseen": unseen, "fitted": fitted}]

    def lengths(self) -> Indices:
        return np.maximum(self._lengths, self.form == "words", dtype=np.int64)

    def decode(self, ids: list[int], state: State) -> str | None:
        return self._tokenizer.decode(ids) if self.form == "pretrained" else None

    def show(self, row: int, sample: Mapping[str, Sample], state: State) -> Panels:
        """The decoded text of a pair, or of a source or target, for `inspect`."""
        if self.form != "pretrained" or not (self._is_pair or self.targets or "labels" in sample):
            return {}
        ids = sample[self.name].tolist()
        texts = {self.columns[0]: ids}
        if self._is_pair:
            before, *between, _ = self._tokenizer.added_tokens()
            mark = between[0] if between else []
            ends = range(len(before) + len(mark), len(ids) + 1) if mark else ()
            end = next((end for end in ends if ids[end - len(mark) : end] == mark), None)
            texts = {" + ".join(self.columns): ids}
            if end is not None:
                texts = dict(zip(self.columns, (ids[:end], ids[end:])))
        decode, is_trained = self._tokenizer.decode, bool(self.targets)
        return {name: [Piece(decode(ids), "", is_trained)] for name, ids in texts.items()}

    def raw_values(self) -> Ragged | None:
        """The tokens before the vocabulary, which would make texts with rare words look equal."""
        if not self.rows.is_held:
            return None
        (block,) = self.rows.parsed(self)
        return Ragged.from_flat(block.parsed.arrays["codes"], block.parsed.arrays["lengths"])

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_own_tokenizer": None}

    @property
    def _tokenizer(self) -> TextTokenizer:
        """The field's own tokenizer, or in a worker the one that the process shares."""
        if self._own_tokenizer is not None:
            return self._own_tokenizer
        name, cuts_left = self._tokenizer_name, self._conventions.get("cuts_left", False)
        return shared_tokenizer(
            name, self.options.max_length, self._digest, self._is_pair, cuts_left
        )

    def _named_tokenizer(self) -> Location | None:
        """The tokenizer's name. A target defaults to the tokenizer of an earlier text field."""
        earlier = self.context.earlier.values() if self.options.target else ()
        texts = [self, *(each for each in earlier if isinstance(each, TextField))]
        return next(filter(None, (each.options.tokenizer for each in texts)), None)

    def _further_columns(self) -> list[str]:
        """The columns that a subclass reads beside the texts."""
        return []

    def _open_tokenizer(self, name: Location) -> None:
        saved = self.context.saved or {}
        name = saved_path(name, saved.get("tokenizer"))
        if self._gives_mask or self.options.target:
            kept = {key: saved[key] for key in _CONVENTIONS if key in saved}
            self._conventions = kept if saved else conventions_of(str(portable(name)))
        if self.options.target and self._conventions.get("marks_languages"):
            raise ConfigError(
                f"The tokenizer {name} marks a target with its language, which a text field "
                "cannot do.\nTokenise the rows with it, and read them with dataset=huggingface."
            )
        cutting = self._is_pair, self._conventions.get("cuts_left", False)
        make = partial(TextTokenizer, name, self.options.max_length, self.context.key, *cutting)
        tokenizer = self.rows.once(f"{self.name}.tokenizer", make)
        self._takes_types = self._conventions.get("takes_types", tokenizer.has_types)
        self._keeps_types = self._gives_mask and self._takes_types and tokenizer.has_types
        tokenizer.require_as_trained(saved)
        self._tokenizer_name, self._digest = str(portable(name)), tokenizer.digest
        self._facts = tokenizer.facts | {"tokenizer": self._tokenizer_name}
        self._end_id = saved.get("end_id")
        if self._end_id is None and self.context.packs:
            self._end_id = tokenizer.end_id(self.options.end_token)
        if self._end_id is not None:
            self._facts["end_id"] = self._end_id
        if self.rows.is_held:
            self._own_tokenizer = tokenizer
        else:
            keep_loaded(self._tokenizer_name, tokenizer, self._is_pair)

    def _parse_inputs(self, cells: Sheet) -> Entry:
        """Parses pairs, targets and prefixed texts. A blank target makes its row unusable."""
        for name in () if self.options.target else self.columns:
            cells.require_in_all_parts(name)
        texts = [cells.text(name) for name in self.columns]
        is_filled = np.all(list(map(are_filled, texts)), 0)
        meta = {"empty": int(np.sum(~is_filled)), "missing": min(t.null_count for t in texts)}
        first, *second = (each.fill_null("") for each in texts)
        if prefix := self.options.prefix:
            start, between = (pa.scalar(text, first.type) for text in (prefix, ""))
            first = pc.binary_join_element_wise(start, first, between)
        inputs = pa.table([first, *second], ["first", "second"][: len(texts)])
        arrays = self._encoded(inputs, np.sum([text_sizes(each) for each in (first, *second)], 0))
        if self.options.target:
            arrays["untrained"] = np.flatnonzero(~is_filled)
        return Entry(arrays, meta)

    def _encoded(self, inputs: list[list[str]] | pa.Table, sizes: Indices) -> dict[str, np.ndarray]:
        """Tokenises lists of words, or a table of one or two texts. `sizes` are in bytes."""
        tokenizer = self._tokenizer

        def work(rows: slice) -> dict[str, np.ndarray]:
            if isinstance(inputs, list):
                return tokenizer.encode_inputs(inputs[rows], are_words=True)
            first, *second = inputs[rows].to_pydict().values()
            return tokenizer.encode_inputs(list(zip(first, *second)) if second else first, False)

        with tokenizer.on_our_threads():
            runs = list(in_runs(work, sizes, self.rows.is_held))
        return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}

    def _parse_ready(self, cells: Sheet) -> Entry:
        name, packs = self.columns[0], self.context.packs
        if self._digest is not None:
            raise ConfigError(
                f"{self.context.key('tokenizer')} cuts texts, but the column {name} holds lists.\n"
                "For token ids, remove it; for conversations, use dataset=chat or a chat field."
            )
        marks = [mark for mark in marks_in(cells) if mark in self.columns[1:]]
        tokens = sheet_tokens(cells, name, marks, not packs, self.options.keep_padding)
        tokens = tokens.cut(self.options.max_length)
        if not packs:
            require_single_samples(tokens, cells.where)
        arrays = {"codes": tokens.ids, "lengths": tokens.lengths, "breaks": tokens.breaks}
        if tokens.labels is not None:
            arrays["labels"] = tokens.labels.astype(np.int32)
            arrays["untrained"] = np.flatnonzero(~tokens.has_target())
        meta = {"form": "ids", "marks": marks, "corrected": tokens.is_changed, "missing": 0}
        return Entry(arrays, meta | {"empty": int(np.sum(tokens.lengths == 0))})

    @cached_property
    def _lengths(self) -> np.ndarray:
        """Each row's token count. For rows not in memory it takes a pass, which most runs skip."""

        def build(draft: Draft) -> dict[str, object]:
            for block in self.rows.outlined(self):
                draft.append("lengths", np.asarray(block.parsed.arrays["lengths"], "<i4"))
            return {}

        if self.rows.is_held:
            return self._scan.arrays["lengths"]
        return self.rows.remember("lengths", {"tokens": self.identity}, build).arrays["lengths"]

    @cached_property
    def _scan(self) -> Entry:
        """One pass over all rows: statistics, `untrained` rows (no target), and any `lengths`."""

        def build(draft: Draft) -> dict[str, Any]:
            found: dict[str, Any] = {"form": None, "lowest": 1, "highest": 0}
            totals = Counter[str]()
            for start, _, parsed in self.rows.outlined(self):
                arrays, meta = parsed.arrays, parsed.meta
                if meta.get("form") and found["form"] not in (None, meta["form"]):
                    raise ConfigError(
                        f"The column {self.columns[0]} holds texts in some rows and ids in others, "
                        f"from {self.rows.where(start)} on.\nStore all in one way."
                    )
                if self.rows.is_held:
                    draft.append("lengths", np.asarray(arrays["lengths"], "<i4"))
                draft.append("untrained", start + arrays.get("untrained", np.empty(0, np.int64)))
                found["form"] = found["form"] or meta.get("form")
                for key in ("marks", "tags", "names"):
                    found[key] = list(dict.fromkeys([*found.get(key, ()), *meta.get(key, ())]))
                found["lowest"] = int(arrays["codes"].min(initial=found["lowest"]))
                found["highest"] = int(arrays["codes"].max(initial=found["highest"]))
                totals.update({key: meta.get(key, 0) for key in ("empty", "missing", "corrected")})
            if totals["missing"] == self.rows.size and not self.rows.is_request:
                raise ConfigError(
                    f"The column {self.columns[0]} is empty in every row.\n"
                    f"Choose another {self.context.key('column', 'text')}."
                )
            return found | totals

        return self.rows.remember("tokens", {"tokens": self.identity}, build)

    def _take_scan(self, scan: Entry) -> None:
        meta, size, max_length = scan.meta, self.rows.size, self.options.max_length
        self.targets = self.targets or [n for n in meta["marks"] if role_of(n) in LOSS_ROLES]
        self.is_marked = bool(meta["marks"])
        untrained = np.asarray(scan.arrays["untrained"])
        self.unusable = [Unusable(untrained, "have no token to train on")]
        self.corrected = bool(meta["corrected"] or len(untrained))
        if meta["empty"]:
            what = "pairs have an empty text" if self._is_pair else "texts are empty"
            self.notes.append(f"{meta['empty']:,} of {size:,} {what}.")
        if max_length is not None and (full := np.sum(self.lengths() == max_length)):
            key = self.context.key("max_length")
            self.notes.append(f"{full:,} texts reach {key}={max_length}, and end there.")

    @property
    def _gives_mask(self) -> bool:
        is_wanted = (
            self.name == "input_ids" and self.options.model_inputs and not self.options.target
        )
        return is_wanted and not (self.context.packs or self.options.keep_padding)

    def _model_inputs(self) -> State:
        """The extra outputs of a field named input_ids, so that `model(**batch)` works."""
        if not self._gives_mask:
            return {}
        return {"model_inputs": ["token_type_ids"] * self._takes_types + ["attention_mask"]}

    @property
    def _gives_labels(self) -> bool:
        """Whether it gives `labels` beside its ids, one for each token."""
        return bool(self.targets) and not self.options.target

    def _labels(self, parsed: Entry) -> np.ndarray:
        return parsed.arrays.get("labels", parsed.arrays["codes"])

    def _ids(self, parsed: Entry, state: State) -> tuple[np.ndarray, Indices]:
        codes, lengths = parsed.arrays["codes"], np.asarray(parsed.arrays["lengths"])
        if self.form != "words":
            return codes, lengths
        if "words" not in parsed.arrays:  # all are empty
            return np.full(len(lengths), words.UNKNOWN, np.int32), lengths + 1
        return words.ids_of(words.words_in(parsed), state["vocabulary"])[codes], lengths
