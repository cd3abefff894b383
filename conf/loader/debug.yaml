defaults:
  - /datamod_loader_debug@_here_
