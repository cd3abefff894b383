"""Tracking, saving and restoring a loader's position in its run."""
