"""Hyperparameter sweeps: running many training jobs, and comparing their results."""
