"""Moved to `datamod.datasets.fields.tokenizer`."""

from datamod.datasets.fields.tokenizer import *  # noqa: F403
