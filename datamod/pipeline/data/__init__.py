"""From a dataset's settings to its data: open, split, fit, build and regroup."""
