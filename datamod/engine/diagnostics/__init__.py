"""Noticing set-ups that run without an error and still go wrong."""
