defaults:
  - /datamod_collate_auto@_here_
