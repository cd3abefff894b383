# @package _global_
# A Slurm job for each point, with a task for each rank.
# Needs: pip install hydra-submitit-launcher
# It has never run on a cluster.
defaults:
  - override /hydra/launcher: submitit_slurm

trainer:
  num_nodes: 1
  enable_progress_bar: false

hydra:
  mode: MULTIRUN
  launcher:
    nodes: ${trainer.num_nodes}
    tasks_per_node: ${trainer.devices}
    cpus_per_task: 4
    timeout_min: 60
