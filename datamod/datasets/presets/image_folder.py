"""dataset=image_folder: an image and its label for each row, from folders or a manifest."""

from datamod.config.schema.files.images import ImageKeys
from datamod.datasets.presets.listed import ListedPreset


class ImageFolderPreset(ListedPreset):
    def propose_input(self) -> ImageKeys:
        option, column = self.option, self.rows.listing.path_column
        return ImageKeys(column, size=option.size, channels=option.channels, range=option.range)
