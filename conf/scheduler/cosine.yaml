# A linear warm-up to lr, and then half a cosine down to the run's last step.
defaults:
  - /datamod_scheduler_cosine@_here_
