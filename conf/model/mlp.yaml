defaults:
  - /datamod_model_mlp@_here_
