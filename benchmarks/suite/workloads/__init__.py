"""The data of each row, its goal and its limit."""
