defaults:
  - /datamod_dataset_custom@_here_
