defaults:
  - /datamod_dataset_table@_here_
