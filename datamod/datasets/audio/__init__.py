"""Decoding for the audio field: a clip's samples, and the part of its file that a row names."""
