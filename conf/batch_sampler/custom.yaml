# Your own: set batch_sampler.source._target_.
defaults:
  - /datamod_batch_sampler_custom@_here_
