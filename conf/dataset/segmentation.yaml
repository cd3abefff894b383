defaults:
  - /datamod_dataset_segmentation@_here_
