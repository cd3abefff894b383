# Batches whose padded size stays within max_tokens.
defaults:
  - /datamod_batch_sampler_token_budget@_here_
