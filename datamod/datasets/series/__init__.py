"""Sliding windows over a table of series."""
