"""Bringing batches and exceptions from a worker process to its parent."""
