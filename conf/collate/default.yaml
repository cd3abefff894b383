defaults:
  - /datamod_collate_default@_here_
