"""Arrays in .npy, .npz, HDF5, NIfTI, safetensors and .pt files."""
