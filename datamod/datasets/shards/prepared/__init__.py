"""What is worked out once for each file of shards, and where it is kept."""
