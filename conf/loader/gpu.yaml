# Delivers batches on the Trainer's GPU, and runs batch transforms there.
defaults:
  - /datamod_loader_gpu@_here_
