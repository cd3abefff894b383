# 70,000 pictures of clothes of 28x28; downloaded if absent.
defaults:
  - /datamod_dataset_fashion_mnist@_here_
