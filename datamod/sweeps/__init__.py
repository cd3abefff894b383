"""Running many jobs, and comparing them."""
