defaults:
  - /datamod_dataset_mixture@_here_
