"""From checked settings to each split's loader, with no training framework."""
