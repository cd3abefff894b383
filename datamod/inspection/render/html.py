"""A report as one HTML page. The markup is in page.html, and the style in page.css."""

from base64 import b64encode
from functools import cache
from html import escape
from typing import TYPE_CHECKING

from datamod.inspection.checks.tokens import Excerpt
from datamod.inspection.findings import Facts
from datamod.inspection.render import plots, tables
from datamod.inspection.render.shown import Examples
from datamod.inspection.render.tables import Table

if TYPE_CHECKING:
    from jinja2 import Template

_SMALL_WIDTH = 100  # a narrower picture is enlarged without smoothing


def render(facts: Facts, examples: Examples | None, excerpt: Excerpt | None = None) -> str:
    """Returns the page of an inspection's report."""
    return _template().render(
        title="datamod inspect",
        headline=tables.headline(facts),
        verdict=tables.verdict(facts),
        findings=facts["findings"],
        remarks=facts["remarks"],
        fields=facts["fields"],
        galleries={"Samples": examples} if examples else {},
        excerpt=excerpt,
        sections=tables.sections(facts),
        plots={"Sampling": plots.class_mix(facts), "Batches": plots.lengths(facts)},
    )


def samples_page(
    title: str, subtitle: str, galleries: dict[str, Examples], sections: dict[str, list[Table]]
) -> str:
    """Returns a page of samples and then tables, each under its heading."""
    unused = dict.fromkeys(("verdict", "remarks", "fields", "excerpt"))
    return _template().render(
        unused, title=title, headline=subtitle, galleries=galleries, sections=sections, plots={}
    )


def framed(page: str) -> str:
    """Wraps the page in an iframe, so that it and a notebook cannot style each other."""
    return (
        f'<iframe sandbox="" title="datamod inspect" width="100%" height="720" frameborder="0" '
        f'srcdoc="{escape(page)}"></iframe>'
    )


@cache
def _template() -> "Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("datamod.inspection.render", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    # `printable` returns a plain str, so that even a str subclass with `__html__` is escaped.
    environment.filters["printable"] = tables.printable
    environment.filters["printable_lines"] = tables.printable_lines
    environment.filters["base64"] = lambda raw: b64encode(raw).decode()
    environment.filters["as_table"] = as_table
    environment.tests["small"] = _is_small
    return environment.get_template("page.html")


def as_table(rows: list[dict[str, str]]) -> Table:
    """Returns dicts as a table with a column for each key."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    return Table(names, [[row.get(name, "") for name in names] for row in rows])


def _is_small(png: bytes) -> bool:
    return int.from_bytes(png[16:20]) < _SMALL_WIDTH  # where a PNG's header has its width
