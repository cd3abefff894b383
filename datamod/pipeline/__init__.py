"""Builds each split's loader from checked settings, without any training framework."""
