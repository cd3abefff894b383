"""Renders a report as text for a terminal, or as an HTML page."""
