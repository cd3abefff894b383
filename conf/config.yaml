# Keys and defaults are defined in datamod/config/schema/, and described in docs/config.md.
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
  help:
    app_name: datamod train
    template: |
      Train a model on the data that the config describes.

        python train.py sampler=weighted loader.batch_size=64
        python train.py -m sampler=random,weighted loader.batch_size=32,64
        python train.py --from FILE_OR_RUN lr=0.01
        python train.py sweep=optuna metric=val/acc "lr=tag(log,interval(1e-4,1e-1))"

      == Groups (group=option) ==
      $APP_CONFIG_GROUPS
      == Keys of the chosen options (group.key=value) ==
      $CONFIG
      Choose an option before --help to see its keys. --hydra-help lists Hydra's own flags.
