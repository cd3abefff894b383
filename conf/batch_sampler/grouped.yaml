defaults:
  - /datamod_batch_sampler_grouped@_here_
