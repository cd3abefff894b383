defaults:
  - /datamod_dataset_digits@_here_
