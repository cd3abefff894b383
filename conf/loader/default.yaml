defaults:
  - /datamod_loader_default@_here_
