# Your own: set sampler.source._target_.
defaults:
  - /datamod_sampler_custom@_here_
