# Some of the training rows, shuffled.
defaults:
  - /datamod_sampler_subset@_here_
