# In order and in this process, so that breakpoints work and the same row fails each time.
defaults:
  - /datamod_loader_debug@_here_
