defaults:
  - /datamod_collate_pack@_here_
