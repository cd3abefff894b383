# SGD with momentum, at the root key lr.
defaults:
  - /datamod_optimizer_sgd@_here_
