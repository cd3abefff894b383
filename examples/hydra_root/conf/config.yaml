defaults:
  - datamod  # datamod's groups, at the root
  - _self_

seed: 0  # datamod.seed follows it
