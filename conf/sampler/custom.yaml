defaults:
  - /datamod_sampler_custom@_here_
