# @package _global_
# Several jobs at a time on this machine.
# Needs: pip install hydra-joblib-launcher
defaults:
  - override /hydra/launcher: joblib

trainer:
  enable_progress_bar: false  # the jobs share one terminal

hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: 2
    batch_size: 1
