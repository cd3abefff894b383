# AdamW at the root key lr. optimizer._target_ names another.
defaults:
  - /datamod_optimizer_adamw@_here_
