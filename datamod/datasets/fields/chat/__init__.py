"""Conversations: cells in, and token ids with the loss on their answers out."""
