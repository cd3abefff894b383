# Shuffled, unless loader.shuffle is false.
defaults:
  - /datamod_sampler_auto@_here_
