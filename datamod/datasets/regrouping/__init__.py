"""Making new rows out of each split's rows: packs of whole samples, or windows across them."""
