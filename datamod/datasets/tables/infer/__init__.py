"""Reads columns of text as numbers, booleans or dates, and refuses what is ambiguous."""
