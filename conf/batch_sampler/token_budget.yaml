defaults:
  - /datamod_batch_sampler_token_budget@_here_
