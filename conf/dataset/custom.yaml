# Any map-style or iterable dataset: set dataset.source._target_.
defaults:
  - /datamod_dataset_custom@_here_
