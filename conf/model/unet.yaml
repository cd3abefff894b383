defaults:
  - /datamod_model_unet@_here_
