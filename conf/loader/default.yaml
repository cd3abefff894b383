# No workers, which is fastest for data that is held in arrays.
defaults:
  - /datamod_loader_default@_here_
