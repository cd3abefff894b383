defaults:
  - /datamod_model_cnn@_here_
