# @package _global_
defaults:
  - /datamod_model_causal_lm@model
  - _self_

lr: 2.0e-05  # the usual one would wreck pretrained weights
