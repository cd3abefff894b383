defaults:
  - /datamod_optimizer_sgd@_here_
