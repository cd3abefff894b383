# Gives each part of a mixture, or dataset of a ConcatDataset, its share.
defaults:
  - /datamod_sampler_mixture@_here_
