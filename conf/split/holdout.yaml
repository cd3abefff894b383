defaults:
  - /datamod_split_holdout@_here_
