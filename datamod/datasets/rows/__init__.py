"""Where a dataset's rows are stored. Nothing here knows of images, tokens or labels."""
