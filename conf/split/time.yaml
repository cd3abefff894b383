defaults:
  - /datamod_split_time@_here_
