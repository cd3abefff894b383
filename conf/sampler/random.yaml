# A new shuffle each epoch, or independent draws.
defaults:
  - /datamod_sampler_random@_here_
