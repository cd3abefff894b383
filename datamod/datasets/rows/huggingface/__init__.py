"""The rows of a dataset of the Hugging Face library."""
