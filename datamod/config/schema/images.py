"""The keys of the image folder."""

from dataclasses import dataclass

from datamod.config.schema.base import Count
from datamod.config.schema.tables import Tabular


@dataclass
class ImageFolder(Tabular):
    """Images in class folders, or listed in a manifest table."""

    size: Count | list[Count] | None = None
