"""The errors of one conversation. `Screen` catches them, and names the row or skips it."""


class BadRow(Exception):
    """The row is malformed, or its answers cannot be found."""


class Unsupported(BadRow):
    """The row is well formed, but something that it holds or asks for would be lost."""
