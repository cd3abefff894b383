defaults:
  - /datamod_batch_sampler_bucket@_here_
