# A shuffle that keeps to a few blocks of shards at a time.
defaults:
  - /datamod_sampler_blocks@_here_
