defaults:
  - /datamod_sampler_auto@_here_
