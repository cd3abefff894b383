"""Turning conversations into token ids, with labels that put the loss on the answers."""
