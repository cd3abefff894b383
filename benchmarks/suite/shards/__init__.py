"""The rows of benchmarks/shards.py."""
