defaults:
  - /datamod_dataset_text@_here_
