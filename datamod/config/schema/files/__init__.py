"""The keys of the datasets of files, and of their fields."""
