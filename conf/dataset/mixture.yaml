# Several datasets by name; other keys go to each part that has them.
defaults:
  - /datamod_dataset_mixture@_here_
