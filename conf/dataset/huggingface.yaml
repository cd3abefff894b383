# A Hugging Face dataset, by name or from disk.
defaults:
  - /datamod_dataset_huggingface@_here_
