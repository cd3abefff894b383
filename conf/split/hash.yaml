defaults:
  - /datamod_split_hash@_here_
