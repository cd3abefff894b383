"""Using a finished run: the work behind `datamod test`, `predict`, `trace` and `suspects`."""
