"""`dataset=shards`: tar, Parquet and JSON Lines files of any size, on a disk or at a URL.

The files are scanned once (`prepared/`, `formats/`) into an index of their rows (`index`). The rows
are cut into blocks of consecutive rows (`blocks`), which are the unit of shuffling, downloading and
caching (`fetch/`). Start at `rows.ShardRows`, which ties these together.
"""
