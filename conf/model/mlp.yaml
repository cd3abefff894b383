# One hidden layer, sized from the data. model._target_ names your own.
defaults:
  - /datamod_model_mlp@_here_
