defaults:
  - /datamod_dataset_fashion_mnist@_here_
