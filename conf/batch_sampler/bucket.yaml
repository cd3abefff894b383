# Batches of one size whose rows are of similar length.
defaults:
  - /datamod_batch_sampler_bucket@_here_
