defaults:
  - /datamod_dataset_arrays@_here_
