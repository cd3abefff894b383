# Rows by a hash of their key, so that they stay on their side when data is added.
defaults:
  - /datamod_split_hash@_here_
