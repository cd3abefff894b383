defaults:
  - /datamod_scheduler_cosine@_here_
