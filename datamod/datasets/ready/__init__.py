"""Datasets that come ready-made, and finding their labels and columns."""
