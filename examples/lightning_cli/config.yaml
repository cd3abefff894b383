seed_everything: 0
data:
  dataset: digits
  split: {val: 0.1}
  sampler: weighted
  batch_size: 64
trainer:
  max_epochs: 3
  enable_progress_bar: false
