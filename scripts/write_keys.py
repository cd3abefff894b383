"""Write docs/keys.md from the descriptions in datamod/config/schema/.

python scripts/write_keys.py
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from datamod.config import registry
from datamod.config.descriptions import as_override, class_description, key_descriptions
from datamod.config.fields import KINDS
from datamod.config.schema import base, collate, datasets, run, samplers
from datamod.config.schema.base import keys_of
from datamod.config.schema.files import images, packing, tables

Homes = dict[tuple[type, str], str]  # a heading for each class and key that it describes

PAGE = Path(__file__).resolve().parents[1] / "docs" / "keys.md"
INTRODUCTION = """\
<!-- Written by scripts/write_keys.py from datamod/config/schema/. -->
# Config keys

[Choose an option](config.md) with `group=option`, and set its keys with `group.key=value`.
The first option is the default. A key is shown with its default, or alone if it
is unset. `datamod train sampler=weighted --help` prints the same descriptions.

A *field* is a sample's key or position, with dots for nesting. A *column* is a column of the files,
a field, a dataset's attribute with a value for each row, or those values.
"""
GROUPS = {
    "dataset": "Where samples come from.",
    "fields": "The kinds in `dataset.fields`, as in `{photo:{kind:image,size:64}}`.",
    "split": "Which rows are held out. Parts that the data brings are kept.",
    "sampler": "Which training rows are drawn, and in what order.",
    "batch_sampler": "Which rows share a batch. Any option but `none` takes the place of "
    "`sampler` and of the loader's `batch_size`, `shuffle` and `drop_last`.",
    "collate": "How a list of samples becomes a batch.",
    "transform": "How samples are changed as they are read.",
    "loader": "How batches are read. All options have the same keys.",
    "model": "The network to train. All options have the same keys.",
    "loss": "What training minimises. `val/loss` and `test/loss` stay the plain loss.",
    "optimizer": "How the weights are updated, at the root key `lr`.",
}
# Keys that several options have stand once, after their group's options.
SHARED: dict[str, dict[str, type[base.Options]]] = {
    "dataset": {
        "Files": base.DatasetOptions,
        "Filters": base.FilterOptions,
        "Declarations": base.ComposedOptions,
        "Table layout": tables.TabularOptions,
        "Labels": tables.SeveralLabelsOptions,
        "Packing": packing.PackingOptions,
        "Ready datasets": datasets.ReadyDatasetOptions,
    },
    "fields": {"Column": base.FieldOptions, "Paths": images.MediaKeys},
    "batch_sampler": {"Batching": samplers.BatchingOptions},
    "collate": {"Tuples": collate.CollateOptions},
}
SHARED_NOTES = {"Table layout": "Unset, each is found from the file."}


def options_in(group: str) -> dict[str, type[base.Options]]:
    """The group's options by their headings."""
    if group == "fields":
        return {f"kind={name}": options for name, options in KINDS.items()}
    return {f"{group}={name}": each for name, each in registry.built_in_options(group).items()}


OPTIONS = {
    heading: options
    for group in ("fields", *registry.GROUPS)
    for heading, options in options_in(group).items()
}


def find_homes() -> Homes:
    """Where each description is printed."""
    homes: Homes = {}
    for sections in SHARED.values():
        for heading, shared in sections.items():
            homes |= {(shared, key): heading for key in own_keys(shared)}
    for heading, options in OPTIONS.items():  # or else the first option that has it
        for key, description in key_descriptions(options).items():
            homes.setdefault((description.owner, key), heading)
    return homes


def own_keys(options: type[base.Options]) -> list[str]:
    return [key for key, each in key_descriptions(options).items() if each.owner is options]


def link(heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{heading if '=' in heading else heading.lower()}](#{anchor})"


def key_list(options: type[base.Options], keys: list[str], defaults: dict[str, object]) -> str:
    described = key_descriptions(options)
    return "\n".join(f"- **`{as_override(k, defaults[k])}`**: {described[k].text}" for k in keys)


def option_section(heading: str, options: type[base.Options], homes: Homes) -> Iterator[str]:
    group, _, name = heading.partition("=")
    is_kind = group == "kind"
    preset = {} if is_kind else registry.preset_of(group, name)
    defaults = vars(options()) | preset
    keys_under = defaultdict(list)
    for key, description in key_descriptions(options).items():
        keys_under[homes[description.owner, key]].append(key)
    own = keys_under.pop(heading, [])

    yield f"### {heading}"
    yield class_description(options) if is_kind else registry.description_of(group, name)
    yield key_list(options, own, defaults)
    links, changed = [], {key for key in preset if key not in own and preset[key] is not None}
    for home in sorted(keys_under, key=OPTIONS.__contains__):  # the shared sections first
        keys = keys_under[home]
        if home not in OPTIONS:
            links.append(link(home))
            continue
        changed |= {key for key in keys if defaults[key] != getattr(OPTIONS[home](), key)}
        if OPTIONS[home] is not options:  # or else they differ only in their defaults
            is_all = len(keys) == list(homes.values()).count(home) > 2
            named = "" if is_all else ", ".join(f"`{key}`" for key in keys) + " of "
            links.append(named + link(home))
    if changed:
        settings = (f"`{as_override(key, defaults[key])}`" for key in defaults if key in changed)
        yield f"Defaults: {', '.join(settings)}."
    if links:
        yield f"{'Also' if own else 'Keys'}: {'; '.join(links)}."


def paragraphs() -> Iterator[str]:
    homes = find_homes()
    yield INTRODUCTION.strip()
    for group in ("dataset", "fields", *registry.GROUPS[1:]):
        yield f"## {group}"
        yield GROUPS.get(group, "")
        for heading, options in options_in(group).items():
            yield from option_section(heading, options, homes)
        for heading, shared in SHARED.get(group, {}).items():
            yield f"### {heading}"
            yield SHARED_NOTES.get(heading, "")
            yield key_list(shared, own_keys(shared), vars(shared()))
    yield "## Root keys"
    yield key_list(run.RootOptions, keys_of(run.RootOptions), vars(run.RootOptions()))


def page() -> str:
    return "\n\n".join(filter(None, paragraphs())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
