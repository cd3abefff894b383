defaults:
  - /datamod_batch_sampler_fixed@_here_
