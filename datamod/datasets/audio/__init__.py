"""Audio clips in class folders, or listed in a manifest."""
