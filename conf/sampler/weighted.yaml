defaults:
  - /datamod_sampler_weighted@_here_
