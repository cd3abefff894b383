"""Running tasks in the consumer's thread, or ahead of it on workers."""
