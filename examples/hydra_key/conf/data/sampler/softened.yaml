# An option of your own, made from one of datamod's.
defaults:
  - weighted

power: 0.5
