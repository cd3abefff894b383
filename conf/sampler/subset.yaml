defaults:
  - /datamod_sampler_subset@_here_
