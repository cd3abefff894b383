"""MkDocs hooks that add pages from outside docs/, so that links work in a clone and on the site.

The README is the home page, and an example that a page links to is shown as a page of its code.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")  # the path in a link to a file
SHOWN = (".py", ".toml", ".yaml")  # of a folder's files


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked: set[Path] = set()

    def relinked(source: Path) -> str:
        """The file's text, with its links as seen from docs/."""

        def replace(link: re.Match[str]) -> str:
            target = (source.parent / link[0]).resolve()
            if target.is_relative_to(DOCS) or not target.exists():  # MkDocs reports the latter
                return Path(os.path.relpath(target, DOCS)).as_posix()
            linked.add(target)
            return page_of(target)

        return LINK.sub(replace, source.read_text("utf-8"))

    for file in files.documentation_pages():
        file.content_string = relinked(DOCS / file.src_uri)
    for name, page in PAGES.items():
        files.append(File.generated(config, page, content=relinked(ROOT / name)))
    for path in sorted(linked - {ROOT / name for name in PAGES}):
        hidden = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page_of(path), content=listing(path), inclusion=hidden))
    return files


def page_of(path: Path) -> str:
    name = path.relative_to(ROOT).as_posix()
    return PAGES.get(name, f"source/{name.lstrip('.')}.md")


def listing(path: Path) -> str:
    """A page with the code of a file, or of the files in a folder. The search leaves it out."""
    parts = ["---\nsearch: {exclude: true}\n---", f"# {path.relative_to(ROOT).as_posix()}"]
    inside = sorted(each for each in path.rglob("*") if each.suffix in SHOWN)
    for file in inside if path.is_dir() else [path]:
        if file != path:
            parts.append(f"## `{file.relative_to(path).as_posix()}`")
        parts.append(f"````{file.suffix[1:]}\n{file.read_text('utf-8')}````")
    return "\n\n".join(parts)
