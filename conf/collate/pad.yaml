defaults:
  - /datamod_collate_pad@_here_
