defaults:
  - /datamod_optimizer_adamw@_here_
