# Two convolutions and a hidden layer, for images.
defaults:
  - /datamod_model_cnn@_here_
