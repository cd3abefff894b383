"""What each format of shard holds, and where its rows are."""
