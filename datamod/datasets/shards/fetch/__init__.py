"""Fetches blocks (runs of consecutive rows) of shards into the cache, and reads rows from it."""
