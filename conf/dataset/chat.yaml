defaults:
  - /datamod_dataset_chat@_here_
