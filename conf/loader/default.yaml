# Times the first batches, and starts workers only where they help.
defaults:
  - /datamod_loader_default@_here_
