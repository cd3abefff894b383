"""Which columns a sample has, and which of them are its input and its label."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from datamod.datasets.column_names import INPUT_NAMES, TOKEN_NAMES, Names, choose_label, listed
from datamod.datasets.reader import ReadContext
from datamod.datasets.shards.formats.base import SCALARS, CellKind
from datamod.datasets.shards.formats.tar import NAMING
from datamod.datasets.shards.table import FEATURE_KINDS
from datamod.datasets.tables.io.overrides import list_override
from datamod.errors import ConfigError, show

if TYPE_CHECKING:
    from datamod.config.schema.shards import ShardsOptions

_ARRAYS = ("floats", "integers", "array")
_TEXT_NAMES = ("text", "txt", "content", "sentence", "document")


class Chosen(NamedTuple):
    """Checkpoints keep it."""

    form: str  # "fields", "tokens", or "table" for columns that become one input
    input: str
    fields: dict[str, Any]  # each one's column and kind; of a table, each column's kind of feature

    @property
    def columns(self) -> list[str]:
        return list(self.fields) if self.form == "table" else [n for n, _ in self.fields.values()]


def label_of(
    kinds: Mapping[str, CellKind],
    named: Mapping[str, Any],
    option: "ShardsOptions",
    context: ReadContext,
) -> str | None:
    """`named` are the columns whose classes have names."""
    names = Names(name for name, kind in kinds.items() if kind in SCALARS)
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
    kinds: Mapping[str, CellKind],
    label: str | None,
    option: "ShardsOptions",
    context: ReadContext,
) -> Chosen:
    names = Names(kinds)
    if context.fitted is not None:
        return _as_fitted(Chosen(*context.fitted["chosen"]), kinds)
    key = "input" if option.text is None else "text"
    wish = getattr(option, key)
    wish = None if wish is None else names.find(f"dataset.{key}", wish)
    left_out = {label, *names.find_all("dataset.drop", option.drop, context)}
    if option.columns is not None:
        wanted = names.find_all("dataset.columns", option.columns, context)
    else:
        left_out |= set(map(names.get, context.reserved))
        wanted = [name for name in kinds if _is_usual(format, name, kinds[name])]
    kept = {name: kinds[name] for name in wanted if name not in left_out}
    kept |= {wish: kinds[wish]} if wish else {}
    if not kept:
        raise ConfigError(
            f"dataset.path={show(option.path)} has no column left to learn from, of "
            f"{list(kinds)[:10]}.\nCheck dataset.columns and dataset.drop."
        )
    fields = {name: [name, kind] for name, kind in kept.items()}
    images = [name for name, kind in kept.items() if kind == "image"]
    if tokens := _tokens(kept, wish, option):
        return _without_features(option, tokens)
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
        found = Names(texts).first(*_TEXT_NAMES)
    if found or format == "tar" or not set(kept.values()) <= set(FEATURE_KINDS):
        return _without_features(option, Chosen("fields", found or next(iter(kept)), fields))
    declared = names.find_all("dataset.categorical", option.categorical, context)
    features = {n: "categorical" if n in declared else FEATURE_KINDS[k] for n, k in kept.items()}
    return Chosen("table", "features", features)


def _tokens(
    kept: Mapping[str, CellKind], wish: str | None, option: "ShardsOptions"
) -> Chosen | None:
    """None unless there are token ids, or texts and a tokenizer."""
    if option.tokenizer is not None:
        texts = [name for name, kind in kept.items() if kind == "text"]
        column = wish or Names(texts).first(*_TEXT_NAMES) or (texts[0] if len(texts) == 1 else None)
        if column not in texts:
            raise ConfigError(
                "dataset.tokenizer needs one column of text, and the shards have "
                f"{', '.join(texts[:20]) or 'none'}.\nName it with dataset.text."
            )
        name = "input_ids" if option.pack else "tokens"
        return Chosen("tokens", name, {name: [column, "text"]})
    lists = [name for name, kind in kept.items() if kind == "integers"]
    column = Names([wish] if wish else lists).first(*TOKEN_NAMES)
    if column is None and (option.pack or option.vocab_size or option.text is not None):
        column = wish
    has_image = wish is None and "image" in kept.values()
    if column not in lists or has_image:
        return None
    labels = {"labels": ["labels", "integers"]} if "labels" in lists else {}
    name = "input_ids" if option.pack or labels else "tokens"
    return Chosen("tokens", name, {name: [column, "integers"], **labels})


def _is_usual(format: str, name: str, kind: CellKind) -> bool:
    """What is in a sample without being asked for."""
    if format == "tar":
        return name not in NAMING and not name.startswith("json.")
    return kind != "other"


def _without_features(option: "ShardsOptions", chosen: Chosen) -> Chosen:
    if option.categorical is not None:
        input = chosen.fields[chosen.input][0]
        raise ConfigError(
            f"dataset.categorical is for a table's features, but the input is {input}.\nRemove "
            f"it, or add {list_override('dataset.drop', [*listed(option.drop), input])}"
        )
    return chosen


def _as_fitted(chosen: Chosen, kinds: Mapping[str, CellKind]) -> Chosen:
    """Files to try a model on need only its input."""
    known = {*kinds, *(["image"] if "image" in kinds.values() else [])}
    needed = chosen.columns if chosen.form == "table" else [chosen.fields[chosen.input][0]]
    if lacking := [name for name in needed if name not in known]:
        raise ConfigError(
            f"The checkpoint was trained on the columns {', '.join(lacking[:10])}, which the "
            f"shards lack.\nAdd them. They have: {', '.join(list(kinds)[:30])}."
        )
    if chosen.form == "table":
        return chosen
    return chosen._replace(
        fields={f: each for f, each in chosen.fields.items() if each[0] in known}
    )
