"""`num_workers="auto"`."""
