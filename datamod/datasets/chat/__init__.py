"""Conversations, tokenised with a chat template, with the loss on their answers."""
