# Four persistent worker processes, for datasets that decode or augment.
defaults:
  - /datamod_loader_workers@_here_
