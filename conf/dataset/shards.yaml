# Tar, Parquet or JSON Lines files, local or remote, read a block at a time.
defaults:
  - /datamod_dataset_shards@_here_
