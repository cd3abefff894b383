"""Lists the files of a manifest: a table with a row for each image or clip."""

import os
import re
from collections import Counter

from datamod.config.schema.base import FieldName
from datamod.config.schema.files.images import ImageFolderOptions
from datamod.datasets.images.formats import ANY_MEDIUM, IMAGES, OTHER_FORMATS, Medium, suffix
from datamod.datasets.images.listing import FileListing
from datamod.datasets.images.names import relocated
from datamod.datasets.reader import ReadContext
from datamod.datasets.stored_paths import StoredNames, stored_path
from datamod.datasets.tables import Sheet, read_sheet, table_files
from datamod.errors import ConfigError, abbreviate
from datamod.sources import PackedList

_LOOKED_AT = 100  # rows
_BOX_COLUMN = re.compile(r"(.*[-_. ])?(b?box|x[-_ ]?min|x[-_ ]?center|x1|left)", re.IGNORECASE)


def list_manifest(
    path: str,
    option: ImageFolderOptions,
    context: ReadContext,
    medium: Medium,
    declared: FieldName | None,
) -> FileListing:
    """The listing of a manifest. `declared` is the column that `dataset.fields` names, if any."""
    sheet = read_sheet(path, option, context)
    column = (declared is not None and sheet.get(declared)) or _path_column(sheet, option, medium)
    listing = manifest_listing(path, sheet, column, option)
    if medium is IMAGES and option.fields is None:
        _refuse_boxes(sheet, listing.names, option)
    return listing


def manifest_listing(
    path: str, sheet: Sheet, column: str, option: ImageFolderOptions
) -> FileListing:
    """The listing of the manifest at `path`, whose `column` has the rows' files."""
    root = _manifest_root(path, option)
    return FileListing(
        root,
        PackedList(paths_in(sheet, column, root)),
        list(sheet.notes),
        sheet.origins().parts(),
        sheet=sheet,
        path_column=column,
        files=list(map(os.path.abspath, table_files(path))),
        corrected=sheet.corrected,
    )


def _refuse_boxes(sheet: Sheet, names: PackedList, option: ImageFolderOptions) -> None:
    """Refuses a table of boxes, which would give the whole image once with each box's label."""
    if column := next(filter(_BOX_COLUMN.fullmatch, sheet.names), None):
        ((name, count),) = Counter(names).most_common(1)
        if count > 1:
            raise ConfigError(
                f"dataset.path={option.path} has {count} rows for {name}, and the column {column}, "
                "so its rows are boxes and not images.\nConvert it to COCO's JSON for "
                "dataset=coco, or save each box as an image. If they are no boxes, rename that "
                "column."
            )


def paths_in(sheet: Sheet, column: str, root: str) -> list[str]:
    """A column's paths from `root`, as the disk spells them."""
    names = [(name or "").strip().replace("\\", "/") for name in sheet.text(column).to_pylist()]
    if not (stand_in := next(filter(None, names), None)):
        raise ConfigError(f"The column {column} has no path in any row.\nChoose another column.")
    names = [name or stand_in for name in names]  # never read: rows without a path are dropped
    stored = StoredNames()
    names = [stored.path(root, name) for name in names]
    if (found := relocated(names, root, ANY_MEDIUM, f"The column {column}", sheet.notes)) is None:
        if os.path.isdir(os.path.join(root, names[0])):
            raise ConfigError(f"{sheet.where(0)} names {names[0]}, a folder.\n{OTHER_FORMATS}")
        raise ConfigError(
            f"{sheet.where(0)} names {names[0]}, but there is no {os.path.join(root, names[0])}.\n"
            "Set dataset.root to the folder that the paths start from."
        )
    return found


def _manifest_root(path: str, option: ImageFolderOptions) -> str:
    if option.root is not None:
        return os.path.abspath(stored_path(option.root))
    folders = sorted({os.path.dirname(os.path.abspath(file)) for file in table_files(path)})
    if len(folders) > 1:
        raise ConfigError(
            f"dataset.path={option.path} has manifests in several folders: {abbreviate(folders)}.\n"
            "Set dataset.root to the folder that their paths start from."
        )
    return folders[0]


def _path_column(sheet: Sheet, option: ImageFolderOptions, medium: Medium) -> str:
    if (named := getattr(option, medium.key)) is not None:
        return sheet.find(f"dataset.{medium.key}", named)
    fitting = [name for name in sheet.names if holds_paths(sheet, name, medium)]
    if len(fitting) != 1:
        has_masks = fitting and medium is IMAGES
        raise ConfigError(
            f"dataset.path={option.path} has {len(fitting) or 'no'} columns of {medium.key} "
            f"paths.\nName one with dataset.{medium.key}, out of: "
            f"{abbreviate(fitting or sheet.names)}."
            + (" For images with masks, use dataset=segmentation." if has_masks else "")
        )
    return fitting[0]


def holds_paths(sheet: Sheet, name: str, medium: Medium = IMAGES) -> bool:
    """Whether any of a column's first cells has an extension of the medium."""
    try:
        cells = sheet.text(name)[:_LOOKED_AT].drop_null().to_pylist()
    except ConfigError:  # such as a column of lists
        return False
    return any(suffix(cell.strip()) in medium.suffixes | medium.unreadable for cell in cells)
