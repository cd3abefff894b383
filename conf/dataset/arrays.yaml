# Arrays in .npy, .npz, safetensors or .pt files.
defaults:
  - /datamod_dataset_arrays@_here_
