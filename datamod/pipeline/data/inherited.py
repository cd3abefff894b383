"""init_from: encoding new data's inputs as an earlier run did, so that its weights apply.

The scaling, categories and vocabulary are taken over. The labels are those of the new data.
"""

import copy
import warnings

from datamod.aliases import State
from datamod.config.registry import built_in_options
from datamod.datasets.column_names import folded
from datamod.errors import ConfigError, DataWarning
from datamod.pipeline.data.checkpoint_record import label_in
from datamod.pipeline.migrations import in_todays_form

_NO_INPUTS = ("label", "mask", "boxes", "number", "raw")  # kinds of field that inherit nothing


def with_inputs_of(earlier: State, record: State) -> State:
    """A copy of the checkpoint `record` whose inputs take their fitted state from `earlier`."""
    earlier, merged = in_todays_form(earlier), copy.deepcopy(dict(record))
    for each in [merged, *merged.get("parts", {}).values()]:
        names = {each.get("dataset"), earlier.get("dataset")}
        if names <= {None, *built_in_options("dataset")}:
            then, now = _inputs(earlier), _inputs(each)
            if len(then) == len(now) == 1:  # built-in datasets name the input after its kind
                then = dict(zip(now, then.values()))
            if then.keys() != now.keys():
                raise _misfit(f"had the inputs {', '.join(then)}, and this has {', '.join(now)}")
            for name, field in now.items():
                _inherit(then[name], field)
        elif len(names) == 1:  # a plugin's fitted state is opaque, so it is copied whole
            each["fitted"] = earlier["fitted"]
        elif each.get("fitted") or earlier.get("fitted"):
            raise _misfit(f"was fitted to dataset={earlier.get('dataset', 'custom')}")
    return merged


def label_of(record: State) -> object:
    """The column or columns that were the label in a record."""
    return label_in(in_todays_form(record).get("fitted", {}))


def _inputs(record: State) -> State:
    """The `keys` and `state` of each input field. A reader without fields counts as one input."""
    fitted = record.get("fitted", {})
    fields = fitted.get("fields", {}).items()
    inputs = {name: field for name, field in fields if field["keys"]["kind"] not in _NO_INPUTS}
    return inputs or {"one": {"keys": {}, "state": fitted}}


def _inherit(earlier: State, field: State) -> None:
    then, now = earlier["state"], field["state"]
    if differing := _columns(then) ^ _columns(now):
        raise _misfit(
            f"differs in the columns {', '.join(sorted(differing)[:10])}",
            "Give this run the same ones, as with dataset.drop or dataset.categorical",
        )
    if "columns" in now:
        now["columns"] = then["columns"]
    for key in {"channels", "sample_rate", "range"} & then.keys() & now.keys():
        if field["keys"].get(key) is None:
            now[key] = then[key]
    if "vocab_size" in then.keys() | now.keys():
        _inherit_tokens(then, now)


def _columns(state: State) -> set[str]:
    return {f"{folded(fit['name'])} ({fit['kind']})" for fit in state.get("columns", ())}


def _inherit_tokens(then: State, now: State) -> None:
    digests = {each.get("fingerprint") for each in (then, now)}
    if ("vocabulary" in then) != ("vocabulary" in now) or len(digests - {None}) > 1:
        way_out = f"Use {then.get('tokenizer') or 'a field of words without a tokenizer'} as it did"
        raise _misfit("gave its token ids other meanings", way_out)
    if "vocabulary" in now:
        if unknown := len({*now["vocabulary"]} - {*then["vocabulary"]}):
            warn_of_run(
                f"lacks {unknown:,} of these {len(now['vocabulary']):,} words, so they are unknown"
            )
        now.update(vocabulary=then["vocabulary"], vocab_size=then["vocab_size"])
    elif None in digests:
        warn_of_run("is taken to have had the same token ids, which cannot be checked")
        if not now.get("tokenizer") and "vocab_size" in now:
            now["vocab_size"] = max(now["vocab_size"], then.get("vocab_size", 0))


def warn_of_run(text: str) -> None:
    """Warns about the run that init_from names. `text` completes the sentence."""
    warnings.warn(f"The run of init_from {text}.", DataWarning, stacklevel=2)


def _misfit(fault: str, way_out: str = "Declare the data as it did") -> ConfigError:
    return ConfigError(
        f"The run of init_from {fault}, so its weights would misread this data.\n"
        f"{way_out}, or remove init_from."
    )
