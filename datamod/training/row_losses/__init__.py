"""Computes each training row's loss, and averages it over the run."""
