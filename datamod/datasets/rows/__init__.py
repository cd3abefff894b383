"""Where rows lie. Nothing here knows of images, tokens or labels."""
