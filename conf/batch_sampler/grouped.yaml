# Batches whose rows share a column's value, a mixture's part or their images' proportions.
defaults:
  - /datamod_batch_sampler_grouped@_here_
