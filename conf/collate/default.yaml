# Exactly what torch's default_collate gives.
defaults:
  - /datamod_collate_default@_here_
