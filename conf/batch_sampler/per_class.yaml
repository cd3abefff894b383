# Batches of several classes with the same number of rows each.
defaults:
  - /datamod_batch_sampler_per_class@_here_
