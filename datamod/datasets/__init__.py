"""Datasets that config can name, and finding the fields of any dataset."""
