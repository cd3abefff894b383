"""Datasets of the Hugging Face library."""
