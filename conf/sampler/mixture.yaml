defaults:
  - /datamod_sampler_mixture@_here_
