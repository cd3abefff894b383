defaults:
  - /datamod_split_given@_here_
