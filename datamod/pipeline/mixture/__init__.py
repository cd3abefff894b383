"""`dataset=mixture`: each part is read, split and packed by itself, and then they are joined."""
