defaults:
  - data/datamod  # datamod's groups, under the key data
  - _self_

seed: 0  # data.seed follows it
model:
  lr: 0.01
trainer:
  max_epochs: 3
  enable_progress_bar: false
