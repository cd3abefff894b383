# Every training row once, in order.
defaults:
  - /datamod_sampler_sequential@_here_
