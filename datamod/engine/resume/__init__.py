"""Where a loader is in its run, and the saved form of that place."""
