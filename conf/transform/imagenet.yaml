# Random resized crops and flips, normalised as for ImageNet; centre crops to evaluate.
defaults:
  - /datamod_transform_imagenet@_here_
