defaults:
  - /datamod_loss_default@_here_
