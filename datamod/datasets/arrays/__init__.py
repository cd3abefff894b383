"""Arrays in .npy, .npz, safetensors and .pt files."""
