"""Checks that the datasets ("parts") of a mixture are compatible, and finds their shared fields."""

from collections.abc import Mapping
from typing import NoReturn

from datamod.aliases import Sample
from datamod.datasets.reader import FieldSpec
from datamod.errors import ConfigError, conflict, show
from datamod.pipeline.data.dataset import SplitData

_ALIKE = "Give them the same settings: a key of dataset itself, such as dataset.pack, goes to all"


def require_one_input(fields: Mapping[str, Mapping[str, FieldSpec]]) -> None:
    """Refuses parts whose first inputs differ in name or kind."""

    def described(own: Mapping[str, FieldSpec]) -> str:
        inputs = (f"{name} ({spec.kind})" for name, spec in own.items() if spec.role == "input")
        return f"the input {next(inputs, None)}"

    _require_equal({name: described(own) for name, own in fields.items()}, _ALIKE)


def shared_fields(parts: Mapping[str, SplitData]) -> dict[str, FieldSpec]:
    """The fields that all parts have. Before packing, a chat has labels that a corpus lacks."""
    first, *others = (part.fields for part in parts.values())
    names = [name for name in first if all(name in fields for fields in others)]
    return {name: _joined([fields[name] for fields in (first, *others)]) for name in names}


def require_one_kind(parts: Mapping[str, SplitData], resizes: bool) -> None:
    """Refuses parts whose samples differ in fields or shapes. `resizes` exempts image sizes."""
    forms = {name: _form(part, resizes) for name, part in parts.items()}
    _require_equal(forms, _ALIKE)


def require_one_meaning(parts: Mapping[str, SplitData]) -> None:
    """Refuses parts in which the same label or token id would mean different things."""
    kinds = {
        name: "classes as labels" if labels.classes else "quantities as labels"
        for name, part in parts.items()
        if (labels := part.reader.labels) is not None
    }
    _require_equal(kinds, "Say which they are with dataset.num_classes; 0 means quantities")
    several = {
        name: f"the labels {show(labels.several.names)}"
        if labels.several
        else "one label for each row"
        for name, part in parts.items()
        if (labels := part.reader.labels) is not None
    }
    _require_equal(several, "Give all parts the same columns of labels, or the same tags")
    numbered = {name: f"the classes {part.reader.target_classes}" for name, part in parts.items()}
    _require_equal(numbered, "Give all parts the same classes, as with dataset.num_classes")
    words = {
        name: "a vocabulary of words" if "vocabulary" in part.input_state else "ids of a tokenizer"
        for name, part in parts.items()
    }
    _require_equal(words, "Set dataset.tokenizer once, for all parts")
    # Old checkpoints of chats have no tokenizer fingerprint; their own run checked the tokenizer.
    states = {
        n: part.input_state for n, part in parts.items() if part.input_state.get("fingerprint")
    }
    if len({state["fingerprint"] for state in states.values()}) > 1:
        named = {name: f"the tokenizer {state['tokenizer']}" for name, state in states.items()}
        _refuse(named, "Set dataset.tokenizer once, for all parts")


def _form(part: SplitData, resizes: bool) -> str:
    """The part's fields and their shapes, in words that can be compared and shown."""

    def described(name: str, value: Sample) -> str:
        spec = part.fields.get(name, FieldSpec("other"))
        shape = list(getattr(value, "shape", ()))
        if name in part.samples.ragged:
            shape[spec.padded_axis or 0] = "any"
        if spec.kind == "image" and spec.shape:
            shape = list(spec.shape[:1] if resizes else spec.shape)
        return f"{name} {shape}".replace("'", "") if shape and part.fields else name

    sample = part.samples.sample
    if part.input.processor:  # a row may have any number of images
        sample = {n: v for n, v in sample.items() if not n.startswith("images")} | {"images": None}
    fields = sorted(described(name, value) for name, value in sample.items())
    return f"the fields {', '.join(fields)}"


def _joined(specs: list[FieldSpec]) -> FieldSpec:
    first, shapes = specs[0], [spec.shape for spec in specs]
    shape = None
    if None not in shapes:
        shape = tuple(n[0] if len(set(n)) == 1 else None for n in zip(*filter(None, shapes)))
    codes = tuple(map(max, zip(*(spec.codes for spec in specs))))
    # A pad id that is unused in one token file may be a real token in another.
    pad = first.pad if all(spec.pad == first.pad for spec in specs) else None
    return first._replace(shape=shape, codes=codes, pad=pad)


def _require_equal(described: Mapping[str, str], way_out: str) -> None:
    names = list(described)
    for name in names[1:]:
        if described[name] != described[names[0]]:
            _refuse({each: described[each] for each in (names[0], name)}, way_out)


def _refuse(described: Mapping[str, str], way_out: str) -> NoReturn:
    pair = ", and ".join(f"{name} has {what}" for name, what in described.items())
    raise ConfigError(conflict(f"the parts of a mixture must be of one kind, but {pair}", way_out))
