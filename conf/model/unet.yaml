# A small U-Net, for masks.
defaults:
  - /datamod_model_unet@_here_
