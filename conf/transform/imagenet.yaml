defaults:
  - /datamod_transform_imagenet@_here_
