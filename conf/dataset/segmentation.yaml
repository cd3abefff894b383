# Images with a mask of classes for each, matched by name or by a manifest table.
defaults:
  - /datamod_dataset_segmentation@_here_
