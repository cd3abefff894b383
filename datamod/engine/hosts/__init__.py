"""Hosts: what a loader must know about the training framework that reads it."""
