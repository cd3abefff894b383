"""What `train.py` and `datamod train` run."""
