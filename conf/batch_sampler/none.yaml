defaults:
  - /datamod_batch_sampler_none@_here_
