"""Turns a dataset's settings into its data: open, split, fit, build samples, and pack them."""
