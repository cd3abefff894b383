"""dataset=segmentation: an image and its mask for each row, paired by name or in a manifest."""

from dataclasses import replace

from datamod.config.fields import Declaration
from datamod.config.schema.files.images import ImageKeys
from datamod.config.schema.files.scenes import MaskKeys
from datamod.datasets.images.listing import FileListing
from datamod.datasets.presets import image_folder
from datamod.datasets.segmentation.label_maps import classes_in, find_label_map
from datamod.datasets.segmentation.pairs import pairs_by_name, pairs_in_manifest
from datamod.errors import ConfigError, conflict


class SegmentationPreset(image_folder.ImageFolderPreset):
    voc_task = "Segmentation"
    settled = ("classes", "ignore")

    def list_folder(self, root: str) -> FileListing:
        return pairs_by_name(root, self.option, self.context)

    def list_manifest(self, path: str) -> FileListing:
        if self.option.fields is not None:
            return super().list_manifest(path)
        return pairs_in_manifest(path, self.option, self.context)

    def propose_input(self) -> ImageKeys:
        return replace(super().propose_input(), stretch=True)

    def propose(self) -> Declaration:
        option, listing = self.option, self.rows.listing
        mask = MaskKeys(listing.mask_column, num_classes=option.num_classes, ignore=option.ignore)
        mask.classes = option.classes
        if option.classes is None and (path := find_label_map(listing.root)):
            mask.classes = classes_in(path, self.rows.media(listing.mask_column))
            if mask.classes:
                self.own_notes.append(f"The classes are those of {path}.")
            if mask.classes and option.num_classes not in (None, len(mask.classes)):
                clash = (
                    f"dataset.num_classes={option.num_classes}, but {path} has {len(mask.classes)}"
                )
                raise ConfigError(conflict(clash, "Remove dataset.num_classes"))
        return {"image": self.propose_input(), "mask": mask}

    def revise(self, trained: Declaration) -> Declaration:
        revised, listing = super().revise(trained), self.rows.listing
        if "mask" in revised and listing.masks is None:
            del revised["mask"]
        elif "mask" in revised:
            revised["mask"].column = listing.mask_column
        return revised
