# @package _global_
# Tries out submitit without a cluster. It starts all jobs at once.
# Needs: pip install hydra-submitit-launcher
defaults:
  - override /hydra/launcher: submitit_local

trainer:
  enable_progress_bar: false

hydra:
  mode: MULTIRUN
