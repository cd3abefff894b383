defaults:
  - /datamod_model_text@_here_
