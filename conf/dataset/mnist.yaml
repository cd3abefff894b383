defaults:
  - /datamod_dataset_mnist@_here_
