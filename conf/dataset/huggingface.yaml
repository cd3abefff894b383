defaults:
  - /datamod_dataset_huggingface@_here_
