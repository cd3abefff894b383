# Lightning's Trainer; it takes any of its arguments.
defaults:
  - /datamod_trainer_default@_here_
