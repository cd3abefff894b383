# scikit-learn's 1,797 handwritten digits; no download.
defaults:
  - /datamod_dataset_digits@_here_
