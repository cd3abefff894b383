defaults:
  - /datamod_model_auto@_here_
