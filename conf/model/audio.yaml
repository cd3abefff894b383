defaults:
  - /datamod_model_audio@_here_
