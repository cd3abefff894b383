defaults:
  - /datamod_sampler_blocks@_here_
