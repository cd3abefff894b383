"""Why a row cannot be used. Each has a fault and its way out; whoever catches it knows the row."""


class BadRow(Exception):
    """The row is malformed, or its answers cannot be found."""


class Unsupported(BadRow):
    """The row is well formed, but something that it holds or asks for would be lost."""
