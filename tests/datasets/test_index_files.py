from pathlib import Path

import numpy as np
import pytest

from datamod.datasets.index_files import load_split, row_numbers
from datamod.errors import ConfigError


@pytest.mark.parametrize(
    "content",
    [
        b"3\n10\n7",
        b"[3, 10, 7]",
        b"\xef\xbb\xbf3\r\n10\r\n\r\n7\r\n",
        "index\r\n3\r\n10\r\n7\r\n".encode("utf-16"),
        '"Donn\xe9es";;\n"3";;\n10,0;;\n 7.0 ;;\n;;\n'.encode("cp1252"),
        b"# held out\n3\n10\n7\n",
    ],
)
def test_index_files_as_people_save_them(content):
    Path("rows.csv").write_bytes(content)
    assert row_numbers("split.val", "rows.csv").tolist() == [3, 10, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"3\n1,234\n", "line 2"),
        (b"3\n1.000\n", "line 2"),
        (b",row\n0,3\n1,10\n", "line 2"),
        (b"3\nfour\n", "line 2"),
        (b"row\nn/a\n3\n", "line 2"),
        (b"NaN\n3\n", "line 1"),
        (b"about 4\n3\n", "line 1"),
        (b"", "no row numbers"),
        (b"[1.5]", "whole row numbers"),
        (b"[true, false]", "flatnonzero"),
        (b"[1,", "Cannot read"),
        (b"only words", "no row numbers"),
    ],
)
def test_anything_else_is_refused(content, message):
    Path("rows.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        row_numbers("split.val", "rows.txt")


def test_npy_is_read_but_never_unpickled():
    np.save("rows.npy", np.array([3, 1], np.uint8))
    assert row_numbers("split.val", "rows.npy").tolist() == [3, 1]
    np.save("rows.npy", np.array([3, None]))
    with pytest.raises(ConfigError, match="Cannot read"):
        row_numbers("split.val", "rows.npy")


def test_missing_damaged_and_newer_split_files():
    Path("damaged.npz").write_bytes(b"PK\x03\x04 cut short")
    np.savez("newer.npz", version=2, rows=5)
    for name, message in [
        ("absent.npz", "Cannot read"),
        ("damaged.npz", "Cannot read"),
        ("newer.npz", "Upgrade"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load_split(name, 5)
