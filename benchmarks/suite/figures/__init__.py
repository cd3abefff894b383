"""The results, as data, text and a picture. Nothing here imports torch."""
