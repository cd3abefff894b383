# Rows of CSV, TSV, Parquet, Arrow or JSON Lines files.
defaults:
  - /datamod_dataset_table@_here_
