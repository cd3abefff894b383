# Texts or token ids, from a table, a file of lines or a flat token file.
defaults:
  - /datamod_dataset_text@_here_
