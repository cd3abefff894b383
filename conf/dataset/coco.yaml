defaults:
  - /datamod_dataset_coco@_here_
