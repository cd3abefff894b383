"""Delimited text, and finding its layout."""
