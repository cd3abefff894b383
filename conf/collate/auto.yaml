# Stacks, also dataclasses and None, and pads the dataset's ragged columns.
defaults:
  - /datamod_collate_auto@_here_
