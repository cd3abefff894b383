# Whole groups, so that none is on two sides.
defaults:
  - /datamod_split_group@_here_
