defaults:
  - /datamod_split_group@_here_
