"""One module for each thing that an inspection looks at."""
