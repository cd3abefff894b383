defaults:
  - /datamod_loader_gpu@_here_
