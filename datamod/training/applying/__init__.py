"""What `datamod test` and `datamod predict` do with a checkpoint."""
