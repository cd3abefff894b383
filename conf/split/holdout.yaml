# Random rows, stratified where there are class labels.
defaults:
  - /datamod_split_holdout@_here_
