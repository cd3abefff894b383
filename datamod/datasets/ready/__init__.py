"""Dataset objects that users give, which declare nothing, and finding their labels and columns."""
