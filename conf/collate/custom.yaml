defaults:
  - /datamod_collate_custom@_here_
