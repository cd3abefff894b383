"""docs/api.md shows every exported name, and each of them has a docstring with its arguments."""

import inspect
import re
from pkgutil import resolve_name

import datamod
from datamod.config.schema.base import keys_of
from datamod.config.schema.loader import LoaderOptions
from tests.support import ROOT

ENTRIES = re.findall(
    r"^::: (\S+)(?:\n +options: .*members: \[(.*)\])?",
    (ROOT / "docs" / "api.md").read_text("utf-8"),
    re.MULTILINE,
)


def exported(module):
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from exported(value)
        else:
            yield f"{module.__name__}.{name}"


def shown():
    """The names and members on the page, each with its object."""
    for name, members in ENTRIES:
        yield name, (value := resolve_name(name))
        for member in re.findall(r"\w+", members):
            yield f"{name}.{member}", inspect.getattr_static(value, member)


def arguments_of(value):
    """Of a function, or of a constructor that is written out in our code."""
    function = inspect.unwrap(value.__init__ if inspect.isclass(value) else value)
    if not inspect.isfunction(function) or "datamod" not in function.__code__.co_filename:
        return []
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


def test_the_page_has_every_exported_name():
    assert set(exported(datamod)) <= {name for name, _ in ENTRIES}


def test_all_that_it_shows_has_a_docstring():
    # A dataclass or a NamedTuple without one gets its signature.
    lacking = [name for name, value in shown() if re.match(r"\w+\(|$", value.__doc__ or "")]
    assert not lacking, " ".join(lacking)


def test_exported_names_describe_their_arguments():
    lacking = []
    for name in exported(datamod):
        value = resolve_name(name)
        text, passed_on = value.__doc__ or "", []
        if value is datamod.DataModule:  # it says that it takes these
            text, passed_on = datamod.DataPipeline.__doc__ + text, keys_of(LoaderOptions)
        described = [*re.findall(r"^ +\**(\w+):", text, re.MULTILINE), *passed_on]
        lacking += [f"{name}({each})" for each in arguments_of(value) if each not in described]
    assert not lacking, " ".join(lacking)
