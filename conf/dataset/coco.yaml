# Images with boxes, from annotations in COCO's JSON.
defaults:
  - /datamod_dataset_coco@_here_
