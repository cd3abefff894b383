import glob
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pytest
import torch
from braceexpand import braceexpand
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from datamod import DataPipeline
from datamod.datasets.cache import cache_folder
from datamod.datasets.remote import listing
from datamod.datasets.remote.listing import find_files
from datamod.datasets.remote.mirror import mirrored, with_local_files
from datamod.datasets.remote.storage import Storage
from datamod.errors import ConfigError
from tests import runs, samples

NAMES = ["a-2.tar", "a-10.tar", "b-1.txt", "deep/a-3.tar", ".hidden.tar"]


@pytest.mark.parametrize("scheme", ["disk", "s3", "http", "memory"])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", ["a-2.tar", "a-10.tar", "b-1.txt", "deep/a-3.tar"]),
        ("*.tar", ["a-2.tar", "a-10.tar"]),
        ("**/a-?.tar", ["a-2.tar", "deep/a-3.tar"]),
        ("a-{10,2}.tar", ["a-10.tar", "a-2.tar"]),
    ],
)
def test_folders_globs_and_brace_lists(server, tmp_path, scheme, pattern, expected):
    roots = {"disk": f"{tmp_path}/bucket/x/", "memory": f"memory://{tmp_path.name}/x/"}
    root = roots.get(scheme) or server.url(scheme, "bucket/x/")
    for name in NAMES:
        with fsspec.open((root if scheme == "memory" else "bucket/x/") + name, "wb") as file:
            file.write(name.encode())
    found = find_files("path", root + pattern, Storage(), bool)
    assert [(file.url, file.size) for file in found] == [(root + n, len(n)) for n in expected]


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_missing_file_of_a_list_is_named(server, scheme):
    samples.shards()
    with pytest.raises(ConfigError, match=r"names \S+shards/part-3\.tar, which is missing"):
        find_files("path", server.url(scheme, "shards/part-{0..3}.tar"), Storage())


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("table", "http"), ("text", "s3"), ("image_folder", "s3"), ("arrays", "http")],
)
def test_any_dataset_takes_a_url_and_fetches_it_once(server, name, scheme):
    Path("bucket").mkdir()
    path = shutil.move(samples.WRITERS[name]().partition("=")[2], "bucket")
    server.has_ranges = scheme != "http"

    def batches(path):
        return list(DataPipeline({"name": name, "path": path}).loader("train"))

    torch.testing.assert_close(batches(server.url(scheme, path)), batches(path))
    server.requests.clear()
    batches(server.url(scheme, path))
    fetched = [path for method, path, _ in server.requests if method == "GET"]
    assert all("list-type" in path for path in fetched)


def test_a_file_url_is_a_local_path():
    samples.table()
    assert DataPipeline({"name": "table", "path": Path("table.csv").resolve().as_uri()}).has("val")


def test_a_file_that_has_changed_is_fetched_again(server):
    for count in (10, 20):
        samples.write_csv("rows.csv", ["x", "label"], [(n, n % 2) for n in range(count)])
        data = DataPipeline({"name": "table", "path": server.url("http", "rows.csv")})
        assert len(data.indices("predict")) == count


@pytest.mark.slow
def test_credentials_reach_the_server_and_no_file_or_message(server, monkeypatch, caplog):
    samples.shards()
    monkeypatch.setenv("SIGNED", "sig=hunter2")
    url = server.url("http", "shards/part-{0..2}.tar?$SIGNED")
    runs.train(f"dataset=shards dataset.path='{url}' trainer.max_steps=1")
    assert all(path.endswith("?sig=hunter2") for _, path, _ in server.requests)
    written = [file.read_bytes() for file in Path().rglob("*") if file.is_file()]
    assert not any(b"hunter2" in content for content in written)
    shutil.rmtree(".cache")
    server.faults += [403] * 100
    with pytest.raises(ConfigError, match="403") as refusal:
        DataPipeline({"name": "shards", "path": url}).factory()
    assert refusal.value.__context__ is None and "hunter2" not in f"{refusal.value}{caplog.text}"


def test_s3_takes_its_keys_from_the_variables_that_the_url_names(server, monkeypatch):
    samples.shards()
    monkeypatch.setenv("KEY", "other")
    monkeypatch.setenv("SECRET", "a/b")
    assert len(find_files("path", "s3://$KEY:$SECRET@shards/*.tar", Storage())) == 3
    assert all("Credential=other/" in str(headers) for *_, headers in server.requests)


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def copy_of(url):
    """The texts of the files that a reader finds in the copy."""
    local = mirrored("path", url, Storage())
    pattern = f"{local}/**" if os.path.isdir(local) else local
    files = filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True)))
    return sorted(file.read_text() for file in files)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{a,x/b}.csv", ["a.csv", "x/b.csv"]),
        ("{a.csv,y/z/c.csv}", ["a.csv", "y/z/c.csv"]),
        ("{x,y/z}/*.csv", ["x/b.csv", "y/z/c.csv"]),
        ("{x/,y/}", ["x/b.csv", "y/z/c.csv"]),
        ("*.csv", ["a.csv", "http_logs.csv", "it's é.csv"]),
        ("it's ?.csv", ["it's é.csv"]),
    ],
)
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_copy_has_every_file_that_the_url_names(server, scheme, pattern, expected):
    names = ["a.csv", "http_logs.csv", "it's é.csv", "x/b.csv", "y/z/c.csv"]
    write(*(f"bucket/{name}" for name in names))
    assert copy_of(server.url(scheme, f"bucket/{pattern}")) == [f"bucket/{n}" for n in expected]


@pytest.mark.parametrize(
    ("pattern", "cause"), [("{a,a}.csv", "two files"), ("{a,.b}.csv", "hidden or private")]
)
def test_a_list_that_would_lose_a_file_is_refused(server, pattern, cause):
    write("a.csv", ".b.csv")
    with pytest.raises(ConfigError, match=cause):
        copy_of(server.url("http", pattern))


def test_a_deep_folder_on_the_web_is_listed_to_its_end(server):
    write(deep := "d/" * 12 + "a.csv")
    assert copy_of(server.url("http", "d/")) == [deep]


@pytest.mark.parametrize("is_local", [True, False])
def test_a_broken_link_is_not_passed_over(server, is_local):
    write("t/x/a.tar")
    Path("t/x/b.tar").symlink_to("gone")
    with pytest.raises(ConfigError, match=r"b\.tar is listed in its folder, but is missing"):
        find_files("path", "t" if is_local else server.url("http", "t/"), Storage(), bool)


@pytest.mark.parametrize("braces", ["{0..99999999999}", "{a,{0..99999}{0..99999}}", "{a,b}" * 99])
def test_a_huge_list_is_refused_before_it_is_made(braces):
    with pytest.raises(ConfigError, match="lists over 1,000,000 files"):
        find_files("path", f"{braces}.tar", Storage())


@settings(max_examples=30)
@given(
    st.recursive(
        st.sampled_from(["", "a", "{1..3}", "{09..-2..4}", "{c..f}"]),
        lambda inner: st.tuples(st.sampled_from(["{}{}", "{{{},{}}}"]), inner, inner).map(
            lambda drawn: drawn[0].format(*drawn[1:])
        ),
        max_leaves=5,
    )
)
def test_names_are_counted_as_they_would_be_made(pattern):
    assert listing._count_names(pattern) == len(list(braceexpand(pattern)))


def test_a_file_without_a_version_is_known_by_its_bytes(server):
    server.has_versions, places = False, []
    for text in ("old", "new", "new"):
        Path("a.txt").write_text(text)
        places.append(mirrored("path", server.url("http", "a.txt"), Storage()))
        assert Path(places[-1]).read_text() == text
    assert places[1] == places[2] and not list(cache_folder().glob("entries/*.draft"))


def test_bytes_are_not_kept_under_an_earlier_version(server):
    def save(text, seconds):
        Path("a.txt").write_text(text)
        os.utime("a.txt", (seconds, seconds))

    save("old", 1.5e9)
    server.intercept = lambda request: save("new", 1.6e9) if request.command == "GET" else None
    assert copy_of(url := server.url("http", "a.txt")) == ["new"]
    server.intercept = lambda request: None
    save("old", 1.5e9)
    assert copy_of(url) == ["old"]


@pytest.mark.parametrize("damage", [os.remove, lambda file: Path(file).write_text("b.txt")])
def test_a_damaged_copy_is_fetched_again(server, damage):
    write("a.txt")
    damage(mirrored("path", url := server.url("http", "a.txt"), Storage()))
    assert copy_of(url) == ["a.txt"]


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_the_last_copy_serves_only_while_the_server_is_out_of_reach(server, scheme, caplog):
    def drop(request):
        request.close_connection = True
        raise ConnectionError

    url = server.url(scheme, "bucket/*.txt")
    for name in ("bucket/a.txt", "bucket/b.txt"):
        write(name)
        expected = copy_of(url)
    server.intercept = drop
    assert copy_of(url) == expected and "Using the copy" in caplog.text
    for status in (403, 404, 503):
        server.intercept = lambda request, status=status: (status, b"")
        with pytest.raises(ConfigError):
            copy_of(url)


def write_delta_table(table):
    (log := Path(table, "_delta_log")).mkdir(parents=True)
    Path(table, "day=1").mkdir()
    for name, first in (("old", 0.5), ("new", 100.5)):
        rows = pa.table({"x": [first + n for n in range(10)], "label": [0, 1] * 5})
        parquet.write_table(rows, f"{table}/day=1/{name}.parquet")
    old, new = ({"path": f"day=1/{name}.parquet"} for name in ("old", "new"))
    for version, actions in enumerate([[{"add": old}], [{"remove": old}, {"add": new}]]):
        (log / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


@pytest.mark.parametrize("scheme", ["disk", "s3", "http"])
@pytest.mark.parametrize("pattern", ["", "*/*.parquet", "**/*", "day=1/", "day=1/*.parquet"])
def test_every_listing_obeys_a_delta_log(server, scheme, pattern):
    write_delta_table("bucket/t")
    path, dead = f"bucket/t/{pattern}", []
    path = path if scheme == "disk" else server.url(scheme, path)
    (found,) = find_files("path", path, Storage(), dead=dead)
    assert found.url.endswith("new.parquet") and dead[-1].endswith("old.parquet")


@pytest.mark.parametrize("name", ["table", "shards"])
def test_deleted_rows_stay_deleted_at_a_url(server, name):
    write_delta_table("t")
    data = DataPipeline({"name": name, "path": server.url("http", "t/*/*.parquet")})
    assert len(data.indices("predict")) == 10


@pytest.mark.parametrize("scheme", ["disk", "s3", "http"])
@pytest.mark.parametrize(
    ("mark", "kind"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")]
)
def test_a_glob_in_a_table_that_we_cannot_replay_is_refused(server, scheme, mark, kind):
    write("bucket/t/data/a.parquet", f"bucket/t/{mark}")
    path = "bucket/t/data/*.parquet"
    with pytest.raises(ConfigError, match=kind):
        find_files("path", path if scheme == "disk" else server.url(scheme, path), Storage())


@pytest.mark.parametrize(
    ("path", "is_corrected"),
    [("t/", False), ("t/*/*.parquet", True), ("{a,b}.csv", False), ("{a,x/c}.csv", True)],
)
def test_a_url_whose_files_were_misread_is_reported(server, path, is_corrected):
    write_delta_table("t")
    write("a.csv", "b.csv", "x/c.csv")
    with_local_files(SimpleNamespace(path=server.url("http", path)), corrected := [])
    assert bool(corrected) == is_corrected


def test_a_folder_is_read_though_its_parent_is_closed(server):
    write("data/a.csv")
    server.intercept = lambda request: (403, b"") if request.path == "/" else None
    assert copy_of(server.url("http", "data/")) == ["data/a.csv"]
