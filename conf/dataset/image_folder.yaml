defaults:
  - /datamod_dataset_image_folder@_here_
