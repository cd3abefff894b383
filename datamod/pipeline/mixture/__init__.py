"""`dataset=mixture`: several datasets ("parts"), each read, split and packed, and then joined."""
