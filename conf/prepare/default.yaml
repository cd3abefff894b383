defaults:
  - /datamod_prepare_default@_here_
