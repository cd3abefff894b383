"""Writing some content to a file, and reading it as a sheet."""

import io
import zipfile
from pathlib import Path

from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.tables import read_sheet


def sheet_of(content, name="t.csv", **keys):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_sheet(name, TabularOptions(**keys))


def read(content, name="t.csv", **keys):
    sheet = sheet_of(content, name, **keys)
    return {name: sheet.values(name).to_pylist() for name in sheet.names}


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()
