"""A report as text for a terminal, or as a page."""
