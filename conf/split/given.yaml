# Rows that you have assigned, or the dataset's own parts.
defaults:
  - /datamod_split_given@_here_
