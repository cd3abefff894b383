"""Choosing the number of workers for `num_workers="auto"`."""
