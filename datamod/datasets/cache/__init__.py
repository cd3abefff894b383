"""A cache on the disk for arrays that are computed once from files, such as decoded images.

An entry is a set of memory-mapped arrays with JSON metadata, shared by epochs, ranks and the jobs
of a sweep. Readers call `cached` with a function that writes the entry to a `Draft`.
"""

from datamod.datasets.cache.building import arrays_of, cached, last_used, scratch_draft
from datamod.datasets.cache.entries import Build, Draft, Entry
from datamod.datasets.cache.filling import fill_in_order
from datamod.datasets.cache.places import cache_folder

__all__ = [
    "Build",
    "Draft",
    "Entry",
    "arrays_of",
    "cache_folder",
    "cached",
    "fill_in_order",
    "last_used",
    "scratch_draft",
]
