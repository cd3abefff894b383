# 70,000 handwritten digits of 28x28; downloaded if absent.
defaults:
  - /datamod_dataset_mnist@_here_
