"""What version 1 fitted to a folder of clips."""

from functools import partial

from datamod.pipeline.migrations import image_folder

migrated = partial(image_folder.migrated, kind="audio", key="sample_rate")
