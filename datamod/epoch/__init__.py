"""Which rows each rank reads at each step, decided before anything is read."""
