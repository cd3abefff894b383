"""Conversations with images, through the model's own processor."""
