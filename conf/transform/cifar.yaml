# Small shifts and flips for small images, normalised.
defaults:
  - /datamod_transform_cifar@_here_
