"""The jobs that run once for each shard (scan, fit, pack), and the folder of their results."""
