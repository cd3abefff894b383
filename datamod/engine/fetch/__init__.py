"""Turning indices, or a stream, into a collated batch."""
