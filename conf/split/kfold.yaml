# One fold of a cross-validation.
defaults:
  - /datamod_split_kfold@_here_
