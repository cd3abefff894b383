# @package _global_
# A search for the best `metric`, which also sets the direction.
# Needs: pip install hydra-optuna-sweeper
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: ${oc.select:hydra.launcher.n_jobs,1}  # trials drawn at a time
    sampler:
      seed: 0
