"""Lists images (and audio clips) in class folders or manifests, and decodes images.

`folders` and `manifest` make a `FileListing`, to which `held_out` adds the splits that the dataset
declares. `decoding` turns one file into pixels.
"""
