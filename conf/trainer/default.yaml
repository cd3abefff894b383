defaults:
  - /datamod_trainer_default@_here_
