defaults:
  - /datamod_dataset_shards@_here_
