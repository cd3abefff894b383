"""Helpers of the HTTP client: escaping a URL, and reading the links on a folder's page."""

import re
from html.parser import HTMLParser
from urllib.parse import quote, unquote, urljoin, urlsplit

_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_RESERVED = "%/:?#[]@!$&'()*+,;="


def as_sent(url: str) -> str:
    """The URL with spaces and the like escaped. The rest keeps its spelling."""
    from yarl import URL

    origin, rest = re.split(r"(?<![:/])(?=[/?]|$)", url, maxsplit=1)
    return str(URL(origin)) + quote(_LONE_PERCENT.sub("%25", rest), _RESERVED)


def linked_names(page: bytes, folder: str) -> list[str]:
    """The paths below the URL `folder` that its page links to, escaped as they are there."""
    parser = _Links()
    parser.feed(page.decode(errors="replace"))
    own = urlsplit(folder)
    level = own.path.count("/")
    names = []
    for link in parser.links:
        target = urlsplit(urljoin(folder, link))
        pieces = target.path.split("/")
        is_inside = unquote("/".join(pieces[:level]) + "/") == unquote(own.path)
        if is_inside and target.hostname == own.hostname:
            names.append("/".join(pieces[level:]))
    return [name for name in dict.fromkeys(names) if name]


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = dict(attrs).get("href")
        # Links with a query sort the page, or act on a file.
        if tag == "a" and link and "?" not in link:
            self.links.append(link)
