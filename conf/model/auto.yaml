# The reference model that suits the dataset. model._target_ names your own.
defaults:
  - /datamod_model_auto@_here_
