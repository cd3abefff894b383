defaults:
  - /datamod_split_kfold@_here_
