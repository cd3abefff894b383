"""Arrays that are computed once from files, and shared by epochs, ranks and sweep jobs."""

from datamod.datasets.cache.building import arrays_of, cached, last_used, scratch_draft
from datamod.datasets.cache.entries import Draft, Entry
from datamod.datasets.cache.filling import fill_in_order
from datamod.datasets.cache.places import cache_folder

__all__ = [
    "Draft",
    "Entry",
    "arrays_of",
    "cache_folder",
    "cached",
    "fill_in_order",
    "last_used",
    "scratch_draft",
]
