defaults:
  - /datamod_collate_list@_here_
