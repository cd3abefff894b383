"""Builds the sampler that draws from a mixture's datasets ("parts") in the configured shares."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from datamod.config.mixtures import naming_the_part
from datamod.config.registry import builder_of
from datamod.config.schema.samplers import MixtureOptions
from datamod.epoch.mixing import MixedPart, PartsSampler, Phase
from datamod.errors import ConfigError, conflict
from datamod.pipeline.blocks import placement_of
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.rows import SamplerRows
from datamod.samplers import ArraySampler, as_array_sampler
from datamod.sources.views import split_view


def mix(options: MixtureOptions, rows: SamplerRows) -> PartsSampler:
    """The sampler that draws from each part's own sampler, in the given shares."""
    data, sources, first_row = rows.built, {}, 0
    for name, part in data.members.items():
        with naming_the_part(name):
            sampler = _own_sampler(name, rows)
        placement = placement_of(part.dataset)
        is_far = placement is not None and placement.prefers_blocks
        sources[name] = MixedPart(first_row, sampler, getattr(sampler, "lanes", 1) if is_far else 1)
        first_row += len(part.rows["train"])
    sizes = tuple(len(source.sampler) for source in sources.values())
    per_row = units_in_a_row(rows.key, options.unit, data)

    def phase(start: int, shares: Any) -> Phase:
        if shares is None:
            return Phase(start, sizes)
        if isinstance(shares, Mapping):
            shares = map({str(name): share for name, share in shares.items()}.get, sources)
        return Phase.of(start, [Fraction(float(s)) / units for s, units in zip(shares, per_row)])

    later = [phase(entry["after"], entry["shares"]) for entry in options.schedule or ()]
    phases = [phase(0, options.shares), *later]
    return PartsSampler(sources, phases, options.num_samples or sum(sizes), rows.seed)


def units_in_a_row(key: str, unit: str | None, data: SplitData) -> list[Fraction]:
    """For each part, the mean tokens in a row if the shares count tokens, and otherwise 1."""
    is_text = data.input.kind == "tokens"
    if unit == "tokens" and not is_text:
        raise ConfigError(conflict(f"{key}.unit=tokens, but the parts have none", "Remove it"))
    if unit == "rows" or not is_text or (unit is None and data.reader.labels is not None):
        return [Fraction(1)] * len(data.members)
    counted = (part.training_tokens() for part in data.members.values())
    return [Fraction(max(int(each.sum()), 1), len(each)) for each in counted if each is not None]


def _own_sampler(name: str, rows: SamplerRows) -> ArraySampler:
    """The sampler that the part would have if it were trained on alone."""
    part, option = rows.built.members[name], rows.built.member_samplers[name]
    numbers = part.rows["train"]
    if not len(numbers):
        raise ConfigError("The split leaves it no training rows.\nHold out fewer.")
    view = split_view(part.dataset, numbers, None) if option.name == "custom" else None
    own_rows = replace(
        rows, numbers=numbers, key="sampler", data=part.source, view=view, built=part
    )
    sampler = builder_of("sampler", option.name)(option, own_rows)
    if (ours := as_array_sampler(sampler)) is None:
        raise ConfigError(
            f"Its sampler is a {type(sampler).__name__}, whose order cannot be computed.\n"
            "Derive it from datamod.samplers.ArraySampler."
        )
    return ours
