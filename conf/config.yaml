# Keys and defaults are defined in datamod/config/schema/, and described in docs/keys.md.
defaults:
  - datamod_root
  - dataset: digits
  - split: holdout
  - sampler: auto
  - batch_sampler: none
  - collate: auto
  - transform: none
  - loader: default
  - model: auto
  - loss: default
  - optimizer: adamw
  - scheduler: none
  - trainer: default
  - prepare: default
  - sweep: null
  - _self_

hydra:
  job:
    name: train
    chdir: false
  sweeper:
    params: {}
  job_logging:
    formatters:
      bare:
        format: "%(message)s"
    handlers:
      console:
        formatter: bare
    loggers:  # they would print each request to the Hugging Face Hub or a bucket
      httpx:
        level: WARNING
      azure:
        level: WARNING
      httpx2:
        level: WARNING
