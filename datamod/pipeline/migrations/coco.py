"""What version 1 fitted to images with boxes."""

from datamod.pipeline.migrations.image_folder import migrated

__all__ = ["migrated"]
