# Pads sequences to the longest in the batch.
defaults:
  - /datamod_collate_pad@_here_
