"""Moved to `datamod.datasets.fields.ids`."""

from datamod.datasets.fields.ids import *  # noqa: F403
