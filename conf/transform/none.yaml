defaults:
  - /datamod_transform_none@_here_
