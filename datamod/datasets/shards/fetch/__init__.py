"""Bringing blocks into the cache, and reading rows from there."""
