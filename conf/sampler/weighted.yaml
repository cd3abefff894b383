# Draws by weight; balances the classes unless weights are given.
defaults:
  - /datamod_sampler_weighted@_here_
