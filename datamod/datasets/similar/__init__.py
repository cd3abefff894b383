"""Finds clusters of near copies, for `inspect` and for splits that keep a cluster together."""
