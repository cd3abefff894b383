"""dataset=shards: tar, Parquet and JSON Lines files, read a block at a time where they lie."""
