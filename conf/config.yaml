# Keys and defaults are defined in datamod/config/schema.py, and described in docs/config.md.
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
  - trainer: default
  - _self_

hydra:
  job:
    name: train
    chdir: false
  job_logging:
    formatters:
      bare:
        format: "%(message)s"
    handlers:
      console:
        formatter: bare
  help:
    app_name: datamod train
    template: |
      Train a model on the data that the config describes.

        python train.py sampler=weighted loader.batch_size=64
        python train.py -m sampler=random,weighted loader.batch_size=32,64

      == Groups (group=option) ==
      $APP_CONFIG_GROUPS
      == Keys of the chosen options (group.key=value) ==
      $CONFIG
      Choose an option before --help to see its keys. --hydra-help lists Hydra's own flags.
