# A convolution over a waveform's spectrogram, and a hidden layer.
defaults:
  - /datamod_model_audio@_here_
