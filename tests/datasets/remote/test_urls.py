import shutil
from pathlib import Path

import fsspec
import pytest
import torch

from datamod import DataPipeline
from datamod.datasets.remote.listing import find_files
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


@pytest.mark.parametrize(
    "url",
    [
        "s3://AKIA:hun/ter2@bucket/a.tar",
        "http://me:hunter2@127.0.0.1:9/a.tar",
        "http://hunter2@127.0.0.1:9/a.tar",
        "http://127.0.0.1:9/a.tar?v=1&X-Amz-Signature=hunter2",
    ],
)
def test_credentials_in_a_url_are_refused_without_being_shown(url):
    for path in (url, {"train": [url]}):
        with pytest.raises(ConfigError, match="environment variables") as refusal:
            DataPipeline({"name": "shards", "path": path})
        assert "ter2" not in str(refusal.value)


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
