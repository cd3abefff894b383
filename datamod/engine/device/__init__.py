"""Pinning batches, and delivering them on a device."""
