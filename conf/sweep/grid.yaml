# @package _global_
# Every combination of the listed values, one job after another, as with -m.
hydra:
  mode: MULTIRUN
