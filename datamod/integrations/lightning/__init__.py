"""The DataModule, and what it takes to get along with Lightning."""
