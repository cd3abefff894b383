# Samples as they are, unless train or eval is set.
defaults:
  - /datamod_transform_none@_here_
