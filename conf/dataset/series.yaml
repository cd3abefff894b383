# Sliding windows over a table of one or many series.
defaults:
  - /datamod_dataset_series@_here_
