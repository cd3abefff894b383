defaults:
  - /datamod_loader_workers@_here_
