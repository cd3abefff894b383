# Joins sequences end to end, with offsets and position ids.
defaults:
  - /datamod_collate_pack@_here_
