"""A report as one HTML page."""

from base64 import b64encode
from html import escape
from typing import TYPE_CHECKING

from datamod.inspection.render import plots
from datamod.inspection.render.plots import text
from datamod.inspection.render.tables import FactList, Table, headline, sections, verdict

if TYPE_CHECKING:
    from datamod.inspection.render.examples import Examples

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --page: #f4f5f7; --card: #fff; --ink: #1c2330; --dim: #626c7c;
  --line: #e2e5ea; --blue: #2f6fdb; --grey: #b4bcc9; --red: #c22f2f; --amber: #9a6700;
  --green: #1a7f45 }
@media (prefers-color-scheme: dark) { :root { --page: #12151b; --card: #1b2029; --ink: #e4e8ef;
  --dim: #9aa4b4; --line: #2d3440; --blue: #6ba1ff; --grey: #566073; --red: #ff8080;
  --amber: #e3b341; --green: #56d38a } }
body { margin: 0 auto; padding: 24px; max-width: 1120px; background: var(--page);
  color: var(--ink); font: 14px/1.5 system-ui, sans-serif }
h1 { margin: 0; font-size: 24px } h2 { margin: 0 0 10px; font-size: 16px }
p { margin: 4px 0 12px; color: var(--dim); overflow-wrap: anywhere }
code { font: 12.5px ui-monospace, monospace }
section { margin: 14px 0; padding: 16px 20px; background: var(--card); border-radius: 10px;
  border: 1px solid var(--line) }
.row { display: flex; flex-wrap: wrap; gap: 14px 48px; align-items: flex-start }
.row > div { max-width: 100%; overflow-x: auto }
.beside { display: grid; gap: 14px; flex: 1 1 420px; min-width: 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 18px 3px 0; text-align: left; vertical-align: top; max-width: 640px;
  overflow-wrap: break-word }
th { color: var(--dim); font-weight: 500; white-space: nowrap }
thead th { border-bottom: 1px solid var(--line) } .number { text-align: right }
.cells { width: max-content }
.cells td { border-bottom: 1px solid var(--line); max-width: 420px }
.entry { margin: 10px 0 0; padding-left: 12px; border-left: 3px solid; overflow-wrap: anywhere }
.entry div { color: var(--ink) } .entry p { margin: 0 }
.failed { color: var(--red) } .remark, .skipped { color: var(--amber) }
.passed { color: var(--green) } h2:only-child { margin: 0 }
svg { width: 480px; max-width: 100% } svg text { fill: var(--dim); font-size: 12px }
.before { fill: var(--grey) } .after { fill: var(--blue) }
.grid { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(120px, 1fr)) }
figure { margin: 0; min-width: 0; font-size: 12px }
figure img { width: 100%; aspect-ratio: 1; object-fit: contain; border-radius: 6px; display: block }
figure img.small { image-rendering: pixelated }
figcaption div { overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
figcaption div:last-child { color: var(--dim) }
"""


def render(facts: FactList, examples: "Examples | None") -> str:
    mood = "failed" if facts["findings"] else "passed"
    cards = [f'<h2 class="{mood}">{verdict(facts)}</h2>{_entries(facts["findings"], "failed")}']
    if facts["remarks"]:
        cards.append(f"<h2>Remarks</h2>{_entries(facts['remarks'], 'remark')}")
    if examples is not None:
        cards.append(f"<h2>Samples</h2><p>{text(examples.note)}</p>{_examples(examples)}")
    drawn = {"Sampling": plots.class_mix(facts), "Batches": plots.lengths(facts)}
    for title, tables in sections(facts).items():
        body = "".join(_table(table, marks=title == "Checks") for table in tables)
        if plot := drawn.get(title):
            body = f'<div class="beside">{body}</div>{plot}'
        cards.append(f'<h2>{title}</h2><div class="row">{body}</div>')
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>datamod inspect</title><style>{_STYLE}</style></head>\n<body>"
        f"<h1>datamod inspect</h1><p><code>{text(headline(facts))}</code></p>\n"
        + "".join(f"<section>{card}</section>\n" for card in cards)
        + "</body></html>\n"
    )


def framed(page: str) -> str:
    """In a frame of its own, the page and a notebook cannot style each other."""
    return (
        f'<iframe sandbox="" title="datamod inspect" width="100%" height="720" frameborder="0" '
        f'srcdoc="{escape(page)}"></iframe>'
    )


def _entries(entries: list[dict[str, str]], kind: str) -> str:
    return "".join(
        f'<div class="entry {kind}"><code>{text(each["code"])}</code>'
        f"<div>{text(each['message'])}</div><p>{text(each['way_out'])}</p></div>"
        for each in entries
    )


def _table(table: Table, marks: bool = False, kind: str = "") -> str:
    """With `marks`, the second column holds a check's result, which gives it its colour."""

    def line(cells: list[str], is_head: bool) -> str:
        made = []
        for place, cell in enumerate(cells):
            tag = "th" if is_head or (not table.head and place == 0) else "td"
            style = "number" * (place in table.numeric) or text(cell) * (marks and place == 1)
            made.append(f"<{tag}{f' class={style}' * bool(style)}>{text(cell)}</{tag}>")
        return f"<tr>{''.join(made)}</tr>"

    head = f"<thead>{line(table.head, True)}</thead>" * bool(table.head)
    body = "".join(line(row, False) for row in table.rows)
    return f'<div><table class="{kind}">{head}<tbody>{body}</tbody></table></div>'


def _examples(examples: "Examples") -> str:
    if not examples.pictures:
        names = list({name: 0 for row in examples.rows for name in row})
        rows = [[row.get(name, "") for name in names] for row in examples.rows]
        return f'<div class="row">{_table(Table(names, rows), kind="cells")}</div>'
    figures = []
    for png, caption in examples.pictures:
        is_small = int.from_bytes(png[16:20]) < 100  # its width
        lines = "".join(f'<div title="{text(line)}">{text(line)}</div>' for line in caption)
        figures.append(
            f'<figure><img alt="" class="{"small" * is_small}" src="data:image/png;base64,'
            f'{b64encode(png).decode()}"><figcaption>{lines}</figcaption></figure>'
        )
    return f'<div class="grid">{"".join(figures)}</div>'
