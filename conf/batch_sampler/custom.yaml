defaults:
  - /datamod_batch_sampler_custom@_here_
