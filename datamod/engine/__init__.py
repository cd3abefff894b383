"""The loader's machinery. Only `DataLoader` is public, as `datamod.DataLoader`."""
