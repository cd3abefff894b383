# Keeps fields as lists with an entry for each sample.
defaults:
  - /datamod_collate_list@_here_
