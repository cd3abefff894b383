# One hidden layer, for tables and arrays.
defaults:
  - /datamod_model_mlp@_here_
