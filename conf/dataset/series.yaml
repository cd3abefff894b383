defaults:
  - /datamod_dataset_series@_here_
