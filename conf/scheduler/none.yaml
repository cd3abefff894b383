defaults:
  - /datamod_scheduler_none@_here_
