# Images in class folders, or listed in a manifest table.
defaults:
  - /datamod_dataset_image_folder@_here_
