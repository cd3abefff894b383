"""From settings to objects. Only `compose` is public, as `datamod.compose`."""
