# Arrays in .npy, .npz, HDF5, safetensors or .pt files.
defaults:
  - /datamod_dataset_arrays@_here_
