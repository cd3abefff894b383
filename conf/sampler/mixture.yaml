# Gives each dataset of a ConcatDataset its share of the epoch.
defaults:
  - /datamod_sampler_mixture@_here_
