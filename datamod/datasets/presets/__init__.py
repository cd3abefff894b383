"""The built-in options of the dataset group. Each opens its rows, and guesses their fields."""
