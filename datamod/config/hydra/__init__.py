"""Composing the config with Hydra, in our commands and in users' apps."""
