"""The training code behind `train.py` and `datamod train`."""
