defaults:
  - /datamod_sampler_random@_here_
