"""Which columns a sample has, and which of them are its input and its label."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from datamod.datasets.column_names import (
    INPUT_NAMES,
    LABEL_NAMES,
    TOKEN_NAMES,
    Names,
    choose_label,
    folded,
    is_part_column,
    listed,
)
from datamod.datasets.fields.ready import role_of
from datamod.datasets.fields.text import TEXT_NAMES, refuse_text_pair
from datamod.datasets.reader import Fitted, ReadContext
from datamod.datasets.shards.formats.base import SCALARS, CellKind, Wanted
from datamod.datasets.shards.formats.tar import NAMING
from datamod.datasets.shards.layout import Layout
from datamod.datasets.shards.table import FEATURE_KINDS
from datamod.datasets.tables.io.overrides import list_override
from datamod.errors import ConfigError, show, suggest

if TYPE_CHECKING:
    from datamod.config.schema.shards import ShardsOptions

_ARRAYS = ("floats", "integers", "array")
_NO_CATEGORIES = ("text", "txt", "content", "sentence", "document")  # also without a tokenizer
_CHAT_NAMES = ("messages", "conversations", "conversation", "chosen", "prompt")


class Chosen(NamedTuple):
    """Checkpoints keep it."""

    form: str  # "fields", "tokens", or "table" for columns that become one input
    input: str
    fields: dict[str, Any]  # each one's column and kind; of a table, each column's kind of feature

    @property
    def columns(self) -> list[str]:
        return list(self.fields) if self.form == "table" else [n for n, _ in self.fields.values()]


def worth_indexing(option: "ShardsOptions", context: ReadContext) -> Wanted:
    """Tells by its name whether a column may turn out to be the label, or to decide the split."""
    if context.fitted is not None:
        labels = listed(context.fitted.get("label"))
    else:
        labels = listed(option.label) or ([] if option.pack else ["cls", *LABEL_NAMES])
    names = set(map(folded, (*labels, *context.reserved, *context.consulted)))

    def wanted(name: str) -> bool:
        spellings = {folded(name), folded(name.removeprefix("json."))}
        return is_part_column(name) or not names.isdisjoint(spellings)

    return wanted


def label_of(
    kinds: Mapping[str, CellKind],
    named: Mapping[str, Any],
    option: "ShardsOptions",
    context: ReadContext,
) -> str | None:
    """`named` are the columns whose classes have names."""
    names = Names(name for name, kind in kinds.items() if kind in (*SCALARS, "mixed"))
    if option.pack and context.fitted is None:
        if option.label not in (None, "none"):
            raise ConfigError("The label of a pack is each next token.\nRemove dataset.label.")
        return None
    if option.label is None and context.fitted is None:
        usual = choose_label(names, None, context, option.input)
        only = next(iter(named)) if len(named) == 1 else None
        return names.first("cls", usual, "json.label", only)
    if context.fitted is None and f"json.{option.label}" in kinds and option.label not in kinds:
        return f"json.{option.label}"
    return choose_label(names, option.label, context)


def choose(
    format: str,
    layout: Layout,
    label: str | None,
    part_column: str | None,
    option: "ShardsOptions",
    context: ReadContext,
) -> Chosen:
    kinds = layout.kinds
    names = Names(kinds)
    if context.fitted is not None:
        return _as_fitted(context.fitted, kinds)
    key = "input" if option.text is None else "text"
    wish = getattr(option, key)
    wish = None if wish is None else names.find(f"dataset.{key}", wish)
    left_out = {label, part_column, *names.find_all("dataset.drop", option.drop, context)}
    reserved: set[str | None] = set()
    if option.columns is not None:
        wanted = offered = names.find_all("dataset.columns", option.columns, context)
    else:
        reserved = set(map(names.get, context.reserved))
        offered = [n for n in kinds if n not in layout.partitions and not _is_derived(format, n)]
        wanted = [name for name in offered if format == "tar" or kinds[name] != "other"]
    offered = [name for name in offered if name not in left_out]
    if option.tokenizer is not None:
        wish = _text_column(wish, offered, reserved, kinds, option)
    # A split may go by the text itself, to keep copies on one side.
    left_out |= reserved - {names.get("text"), names.get("txt")}
    kept = {name: kinds[name] for name in wanted if name not in left_out}
    kept |= {wish: kinds[wish]} if wish else {}
    lists = (name for name, kind in kinds.items() if kind not in SCALARS and name not in left_out)
    is_masked = label is None and "loss" in map(role_of, lists)
    if tokens := _tokens(kept, wish, option, is_masked):
        _require_nothing_lost(tokens, kept, option)
        return _without_features(option, tokens)
    if wish is None and option.columns is None and format != "tar":
        has_input = any(kind in ("image", *_ARRAYS) for kind in kept.values())
        if not (has_input or Names(kept).first(*_NO_CATEGORIES)):
            _refuse_conversations(offered, kinds, option)
    if not kept:
        raise ConfigError(
            f"dataset.path={show(option.path)} has no column left to learn from, of "
            f"{list(kinds)[:10]}.\nCheck dataset.columns and dataset.drop."
        )
    fields = {name: [name, kind] for name, kind in kept.items()}
    images = [name for name, kind in kept.items() if kind == "image"]
    for key in ("pack", "vocab_size", "max_length", "end_token"):
        if getattr(option, key) is not None:
            raise ConfigError(
                f"dataset.{key} is for tokens, and the shards have no column input_ids.\nName the "
                "column of ids with dataset.input, or give a dataset.tokenizer for the texts."
            )
    if format == "tar" and label is not None and len(images) == 1 and wish in (None, *images):
        others = {} if option.columns is None else {n: fields[n] for n in fields if n not in images}
        return _without_features(
            option, Chosen("fields", "image", {"image": ["image"] * 2, **others})
        )
    arrays = [name for name, kind in kept.items() if kind in _ARRAYS]
    texts = [name for name, kind in kept.items() if kind == "text"]
    found = wish or Names(images or arrays).first(*INPUT_NAMES, *images, *arrays)
    if found is None and option.columns is None and option.categorical is None:
        found = Names(texts).first(*_NO_CATEGORIES)
    if found or format == "tar" or not set(kept.values()) <= set(FEATURE_KINDS):
        return _without_features(option, Chosen("fields", found or next(iter(kept)), fields))
    if option.columns is None:
        kept |= {name: kinds[name] for name in layout.partitions if name not in left_out}
    declared = names.find_all("dataset.categorical", option.categorical, context)
    features = {n: "categorical" if n in declared else FEATURE_KINDS[k] for n, k in kept.items()}
    return Chosen("table", "features", features)


def _text_column(
    wish: str | None,
    offered: list[str],
    reserved: set[str | None],
    kinds: Mapping[str, CellKind],
    option: "ShardsOptions",
) -> str:
    """As under dataset=text: the one that is asked for, or has a usual name, or is alone."""
    column = wish
    if column is None:
        texts = [name for name in offered if kinds[name] in ("text", "mixed")]
        column = Names(texts).first(*TEXT_NAMES, "txt")
        refuse_text_pair(texts, column)
    if column is None:
        _refuse_conversations(offered, kinds, option)
        others = [name for name in offered if name not in reserved]
        # The text may be what the split goes by, and then the column that is left is not it.
        if len(others) != 1 or any(name in reserved for name in texts):
            raise ConfigError(
                f"No column of {show(option.path)} is named like a text.\nName it with "
                f"dataset.text. {suggest('', list(kinds))}"
            )
        column = others[0]
    if kinds[column] != "text":
        _refuse_conversations([column], kinds, option)
        raise ConfigError(
            f"dataset.tokenizer needs a column of text, and {column} does not have one in each "
            "row.\nName another with dataset.text, or remove dataset.tokenizer."
        )
    return column


def _refuse_conversations(
    offered: list[str], kinds: Mapping[str, CellKind], option: "ShardsOptions"
) -> None:
    if name := Names(n for n in offered if kinds[n] == "other").first(*_CHAT_NAMES):
        raise ConfigError(
            f"The column {name} holds conversations, which dataset=shards does not read.\nUse "
            "dataset=chat; or to learn from the other columns, add "
            f"{list_override('dataset.drop', [*listed(option.drop), name])}"
        )


def _require_nothing_lost(
    tokens: Chosen, kept: Mapping[str, CellKind], option: "ShardsOptions"
) -> None:
    """A sample of tokens has no other input. Masks and the like are read with the ids."""
    others = {name: kind for name, kind in kept.items() if name not in tokens.columns}
    if option.columns is None:
        lost = [name for name, kind in others.items() if kind == "image"]
    else:
        lost = [name for name in others if role_of(name) is None]
    if lost:
        raise ConfigError(
            f"A sample would have only the tokens of {tokens.columns[0]}, and lose "
            f"{', '.join(lost[:10])}.\nTo learn from the tokens alone, add "
            f"{list_override('dataset.drop', [*listed(option.drop), *lost])}. For both, remove "
            "the keys for tokens and tokenise in a transform."
        )


def _tokens(
    kept: Mapping[str, CellKind], wish: str | None, option: "ShardsOptions", is_masked: bool
) -> Chosen | None:
    """None unless there are token ids, or texts and a tokenizer."""
    if option.tokenizer is not None:
        name = "input_ids" if option.pack else "tokens"
        return Chosen("tokens", name, {name: [wish, "text"]})
    lists = [name for name, kind in kept.items() if kind == "integers"]
    column = Names([wish] if wish else lists).first(*TOKEN_NAMES)
    if column is None and (option.pack or option.vocab_size or option.text is not None):
        column = wish
    has_image = wish is None and "image" in kept.values()
    if column not in lists or has_image:
        return None
    labels = {"labels": ["labels", "integers"]} if "labels" in lists else {}
    name = "input_ids" if option.pack or labels or is_masked else "tokens"
    return Chosen("tokens", name, {name: [column, "integers"], **labels})


def _is_derived(format: str, name: str) -> bool:
    """Whether the column of a tar comes from its members' names, or from within one."""
    return format == "tar" and (name in NAMING or name.startswith("json."))


def _without_features(option: "ShardsOptions", chosen: Chosen) -> Chosen:
    if option.categorical is not None:
        input = chosen.fields[chosen.input][0]
        raise ConfigError(
            f"dataset.categorical is for a table's features, but the input is {input}.\nRemove "
            f"it, or add {list_override('dataset.drop', [*listed(option.drop), input])}"
        )
    return chosen


def _as_fitted(fitted: Fitted, kinds: Mapping[str, CellKind]) -> Chosen:
    """Files to try a model on need only its input."""
    known = {*kinds, *(["image"] if "image" in kinds.values() else [])}
    chosen = Chosen(*fitted["chosen"])
    if chosen.form == "table":
        needed = [fit["name"] for fit in fitted["columns"]]
    else:
        needed = [chosen.fields[chosen.input][0]]
    if lacking := [name for name in needed if name not in known]:
        raise ConfigError(
            f"The checkpoint was trained on the columns {', '.join(lacking[:10])}, which the "
            f"shards lack.\nAdd them. They have: {', '.join(list(kinds)[:30])}."
        )
    if chosen.form == "table":
        return chosen._replace(fields={n: kind for n, kind in chosen.fields.items() if n in known})
    return chosen._replace(
        fields={f: each for f, each in chosen.fields.items() if each[0] in known}
    )
