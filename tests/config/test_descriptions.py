"""Each key is described once, in the schema; docs/keys.md and --help show that description."""

import typing
from dataclasses import dataclass, make_dataclass

import pytest
from hydra.core.hydra_config import HydraConfig

import datamod
from datamod.cli.help import help_text
from datamod.config import registry
from datamod.config.descriptions import class_description, key_descriptions
from datamod.config.hydra.compose import Composer
from datamod.config.schema.base import keys_of, types_of
from datamod.config.schema.run import RootOptions
from datamod.errors import Faults
from scripts import write_keys


@dataclass
class StripOptions(datamod.BatchingOptions):
    """Batches that are
    strips."""

    size: int = 4
    """The rows in
    a strip."""
    spare: int = 0


def choices_in(kind):
    if typing.get_origin(kind) is typing.Literal:
        return set(typing.get_args(kind))
    return {choice for each in typing.get_args(kind) for choice in choices_in(each)}


def test_the_page_is_up_to_date():
    page = write_keys.PAGE.read_text("utf-8")
    assert page == write_keys.page(), "Run: python scripts/write_keys.py"


def test_every_key_has_a_description_that_names_its_choices():
    for heading, options in (write_keys.OPTIONS | {"root": RootOptions}).items():
        described = key_descriptions(options)
        assert class_description(options) and list(described) == keys_of(options), heading
        for key, kind in types_of(options).items():
            unnamed = {each for each in choices_in(kind) if f"`{each}`" not in described[key].text}
            assert not unnamed, (heading, key)


def test_a_preset_describes_the_keys_that_it_adds():
    for group in registry.GROUPS:
        for name, options in registry.built_in_options(group).items():
            for key in registry.preset_of(group, name).keys() - set(keys_of(options)):
                assert f"`{key}`" in registry.description_of(group, name)


def test_a_class_without_source_or_docstring_keeps_the_descriptions_of_its_bases():
    made = make_dataclass("Made", [("extra", int, 0)], bases=(StripOptions,))
    assert class_description(made) == ""
    assert list(key_descriptions(made)) == ["sampler", "drop_last", "size"]


@pytest.mark.slow
def test_help_ends_with_the_chosen_options_also_a_registered_one(monkeypatch):
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    registry.options_of("sampler")  # installed packages must register before the table is swapped
    monkeypatch.setattr(registry, "_added", {group: {} for group in registry.GROUPS})
    datamod.register("batch_sampler", "strips", StripOptions, "never:imported")
    monkeypatch.setenv("COLUMNS", "80")
    typed = "dataset=table dataset.fields={photo:image} batch_sampler=strips batch_sampler.size=9"
    composer = Composer()
    overrides = composer.accept([*typed.split(), "batch_sampler.sampler=weighted"], Faults())
    text = help_text(composer, overrides)
    ending = " ".join(text.partition("\ndataset=table: ")[2].split())
    assert "loader=default" in text and "loader=default" not in ending
    assert max(map(len, text.splitlines())) <= 80
    for words in (
        "batch_sampler=strips: Batches that are strips.",
        "batch_sampler.size=9 The rows in a strip. batch_sampler.spare=0 batch_sampler.",
        "batch_sampler.sampler.power=1.0 The weights are raised to it",
        "dataset.fields.photo.stretch=false Resize the whole image",
    ):
        assert words in ending
