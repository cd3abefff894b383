# The task's usual loss. loss._target_ names another.
defaults:
  - /datamod_loss_default@_here_
