"""Images in folders, or listed in a table."""
