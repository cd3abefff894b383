"""Finding rows that are near copies of each other."""
