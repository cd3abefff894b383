defaults:
  - /datamod_sampler_sequential@_here_
