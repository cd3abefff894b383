"""Renders a report for a terminal. Cells are rich `Text`, so nothing in them is read as markup."""

import io
import shutil

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from datamod.inspection.checks.tokens import Excerpt
from datamod.inspection.findings import Facts
from datamod.inspection.render import tables
from datamod.inspection.render.tables import Table, printable, printable_lines

_INDENT = (0, 0, 1, 2)  # top, right, bottom, left


def render(facts: Facts, colour: bool = False, excerpt: Excerpt | None = None) -> str:
    """Returns the report as text, wrapped to the terminal's width."""
    text = io.StringIO()
    console = Console(
        file=text,
        width=max(shutil.get_terminal_size((100, 24)).columns, 60),
        force_terminal=colour,
        force_jupyter=False,
        color_system="standard" if colour else None,
    )
    console.print(_text(tables.headline(facts), "dim"), end="\n\n")
    if facts["fields"]:
        console.print(_text("Fields", "bold"))
        # On one line, however long, so that it can be pasted.
        console.print(_text(f"  {facts['fields']['override']}"), soft_wrap=True, end="\n\n")
    for title, section in tables.sections(facts).items():
        console.print(_text(title, "bold"))
        for table in section:
            console.print(Padding(_table(table), _INDENT, expand=False))
        if title == "Tokens" and excerpt:
            console.print(_text(f"{excerpt.title}, with what is trained on in ⟦ ⟧", "bold"))
            console.print(Padding(_marked(excerpt), _INDENT, expand=False))
    if facts["remarks"]:
        console.print(_text("Remarks", "bold yellow"))
        console.print(_entries(facts["remarks"], "yellow"))
    console.print(_text(tables.verdict(facts), "bold red" if facts["findings"] else "bold green"))
    if facts["findings"]:
        console.print(_entries(facts["findings"], "red"))
    return "\n".join(map(str.rstrip, text.getvalue().split("\n"))).rstrip()


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def _marked(excerpt: Excerpt) -> Text:
    """Marks the trained text in green, and in brackets for output that has no colour."""
    runs = ((printable_lines(text), is_trained) for text, is_trained in excerpt.runs)
    pieces = ((f"⟦{text}⟧", "green") if is_trained else (text, "dim") for text, is_trained in runs)
    return Text.assemble(*pieces, overflow="fold")


def _table(table: Table) -> RichTable:
    made = RichTable(
        box=box.SIMPLE_HEAD if table.head else None,
        show_header=bool(table.head),
        show_edge=False,
        pad_edge=False,
        header_style="dim",
    )
    for place, name in enumerate(table.head or ["", ""]):
        made.add_column(_text(name), justify="right" if place in table.numeric else "left")
    for row in table.rows:
        made.add_row(*map(_text, row))
    return made


def _entries(entries: list[dict[str, str]], style: str) -> Padding:
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    for each in entries:
        lines = [_text(each[key]) for key in ("message", "way_out") if each[key]]
        grid.add_row(_text(each["code"], style), Text("\n", overflow="fold").join(lines))
    return Padding(grid, _INDENT, expand=False)
