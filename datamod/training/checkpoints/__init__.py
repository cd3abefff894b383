"""Checkpoints: saving them, keeping the best, resuming, and starting from another run."""
