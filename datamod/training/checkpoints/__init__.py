"""Saving a run, keeping its best, and carrying it on."""
