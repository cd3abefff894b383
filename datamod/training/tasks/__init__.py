"""The tasks that a network is trained on: their modules, losses and metrics."""
