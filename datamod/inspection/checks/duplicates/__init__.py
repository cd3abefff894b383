"""Finds samples that have copies in another split."""
