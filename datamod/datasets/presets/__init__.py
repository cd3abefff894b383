"""Presets: the built-in choices for `dataset=`. Each opens its rows, and guesses their fields."""
