"""The keys of the image folder."""

from dataclasses import dataclass

from datamod.config.schema.base import Channels, Count, FieldName, Location
from datamod.config.schema.tables import TabularOptions


@dataclass
class ImageFolderOptions(TabularOptions):
    """Images in class folders, or listed in a manifest table."""

    size: Count | list[Count] | None = None
    channels: Channels | None = None  # 3, or what a checkpoint was trained on
    image: FieldName | None = None  # a manifest's column of paths
    root: Location | None = None  # where those paths start, if not beside the manifest
