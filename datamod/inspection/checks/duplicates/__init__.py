"""Finding copies of a sample on both sides of a split."""
