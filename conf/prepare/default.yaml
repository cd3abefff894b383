# Where `datamod prepare` runs its tasks.
defaults:
  - /datamod_prepare_default@_here_
