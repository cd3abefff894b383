"""datamod inside training frameworks."""
