# Your own: set collate.source._target_.
defaults:
  - /datamod_collate_custom@_here_
