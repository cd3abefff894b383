# Batches follow from sampler and loader.batch_size.
defaults:
  - /datamod_batch_sampler_none@_here_
