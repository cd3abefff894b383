# The latest rows by a column's values.
defaults:
  - /datamod_split_time@_here_
