# The mean of a text's token vectors, and a hidden layer.
defaults:
  - /datamod_model_text@_here_
