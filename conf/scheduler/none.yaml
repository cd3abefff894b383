# A constant learning rate. scheduler._target_ names a scheduler.
defaults:
  - /datamod_scheduler_none@_here_
