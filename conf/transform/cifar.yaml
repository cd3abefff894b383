defaults:
  - /datamod_transform_cifar@_here_
