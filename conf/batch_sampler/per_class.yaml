defaults:
  - /datamod_batch_sampler_per_class@_here_
