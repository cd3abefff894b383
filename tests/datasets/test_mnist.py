import gzip
import hashlib
import multiprocessing
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

from datamod import DataModule
from datamod.datasets.cache import cache_folder
from datamod.datasets.mnist import reader
from datamod.datasets.mnist.download import download
from datamod.errors import ConfigError
from tests.runs import predictions, train

IMAGES = np.random.default_rng(0).integers(256, size=(60, 28, 28), dtype=np.uint8)
LABELS = np.arange(60, dtype=np.uint8) % 10


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write(folder, spell="{}.gz".format, pack=gzip.compress):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, array in zip(reader.FILES, (IMAGES[:50], LABELS[:50], IMAGES[50:], LABELS[50:])):
        Path(folder, spell(name)).write_bytes(pack(idx(array)))


def load(name="fashion_mnist", **keys):
    data = DataModule({"name": name, **keys}, batch_size=10)
    data.setup("fit")
    return data


def files_under(folder):
    return [file.name for file in Path(folder).rglob("*.*") if file.suffix != ".lock"]


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Stands in for the publishers, in every test."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *args):
            if self.command == "GET":
                host.asked.append(self.path)

        def log_error(self, *args):
            pass

        def do_GET(self):
            fault = host.faults.pop(0) if host.faults else None
            if fault is None:
                super().do_GET()
            elif fault == "cut":
                with self.send_head() as file:
                    self.wfile.write(file.read(100))
            elif fault != "no answer":
                self.send_error(fault)

    write("served")
    host = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory="served"))
    host.asked, host.faults, host.url = [], [], f"http://127.0.0.1:{host.server_port}"
    files = [Path(f"served/{name}.gz") for name in reader.FILES]
    host.sums = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in files}
    for name, edition in reader.EDITIONS.items():
        local = edition._replace(url=host.url, checksums=tuple(host.sums.values()))
        monkeypatch.setitem(reader.EDITIONS, name, local)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("datamod.datasets.remote.storage.FIRST_PAUSE", 0)
    threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
    with host:
        yield host
        host.shutdown()


def assert_is_the_data(data):
    (batch,) = data.test_dataloader()
    assert batch["image"].dtype == torch.uint8
    assert np.array_equal(batch["image"], IMAGES[50:, None])
    assert batch["label"].tolist() == LABELS[50:].tolist()
    assert sorted([*data.indices("train"), *data.indices("val")]) == list(range(50))


@pytest.mark.parametrize(
    ("folder", "spell", "pack"),
    [
        ("data", "{}.gz".format, gzip.compress),
        ("data", "{}.gz".format, bytes),
        ("data", lambda name: name.replace("-idx", ".idx"), bytes),
        ("data/FashionMNIST/raw", str, bytes),
        ("data/raw", str, gzip.compress),
    ],
)
def test_the_usual_layouts_are_read(server, folder, spell, pack):
    write(folder, spell, pack)
    assert_is_the_data(data := load(path="data"))
    assert "gather" in data.train_dataloader().explain() and not server.asked
    assert data.info.classes[9] == "Ankle boot"


def test_it_can_be_cached():
    for _ in range(2):
        assert_is_the_data(load("mnist", path="served", cache=True))
    assert len(list(cache_folder().glob("entries/*.entry"))) == 1


@pytest.mark.parametrize(
    ("which", "content", "cause"),
    [
        (0, idx(IMAGES[:50])[:-1], "cut short"),
        (0, idx(IMAGES[:50]) + b"x", "has more than"),
        (0, gzip.compress(idx(IMAGES[:50]))[:-20], "ended before"),
        (0, struct.pack(">4I", 0x803, 2**32 - 1, 28, 28), "cut short"),
        (0, idx(IMAGES[:50, :20]), "20×28"),
        (1, b"<html>", "not an IDX file of labels"),
        (1, b"", "not an IDX file"),
        (3, idx(LABELS[:9]), "9 labels"),
        (3, idx(LABELS[:10] + 1), "the label 10"),
    ],
    ids=range(9),
)
def test_a_damaged_file_is_named(which, content, cause):
    Path(f"served/{reader.FILES[which]}.gz").write_bytes(content)
    with pytest.raises(ConfigError, match=f"{reader.FILES[which]}.*{cause}"):
        load(path="served")


def test_one_edition_is_not_taken_for_the_other():
    labels = np.r_[reader.EDITIONS["fashion_mnist"].first_labels, LABELS[:40]].astype(np.uint8)
    Path("served", reader.FILES[1]).write_bytes(idx(labels))
    with pytest.raises(ConfigError, match="Use dataset=fashion_mnist"):
        load("mnist", path="served")


def test_absent_files_are_downloaded_once(server):
    assert_is_the_data(load())
    assert_is_the_data(load())
    assert len(server.asked) == 4
    (cache_folder() / "downloads/FashionMNIST/raw" / f"{reader.FILES[2]}.gz").unlink()
    assert_is_the_data(load())
    assert server.asked[4:] == [f"/{reader.FILES[2]}.gz"]


def test_a_mirror_can_be_named(server):
    write("served/mirror", pack=lambda content: b"")
    for name in server.sums:
        Path("served", name).replace(Path("served/mirror", name))
    assert_is_the_data(load(path="data", url=f"{server.url}/mirror"))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_one_of_several_ranks_downloads(server):
    arguments, fork = (server.url, server.sums, Path("data")), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=download, args=arguments) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 3 and len(server.asked) == 4


def test_a_wrong_download_is_not_kept(server):
    Path(f"served/{reader.FILES[0]}.gz").write_bytes(b"<html>Sign in</html>")
    with pytest.raises(ConfigError, match="checksum"):
        load(path="data")
    assert files_under("data") == [] and len(server.asked) == 1


def test_a_failed_download_leaves_what_was_there_and_what_came_whole():
    Path("empty").mkdir()
    with pytest.raises(ConfigError, match="404"):
        load(path="empty", url=f"{reader.EDITIONS['mnist'].url}/absent")
    assert files_under("empty") == []
    Path(f"served/{reader.FILES[1]}.gz").unlink()
    with pytest.raises(ConfigError, match="404"):
        load(path="data")
    assert files_under("data") == [f"{reader.FILES[0]}.gz"]


def test_a_download_outlasts_passing_faults(server):
    server.faults = [503, "cut", "no answer", None, 429]
    assert_is_the_data(load())


@pytest.mark.parametrize(("status", "attempts"), [(503, 4), (404, 1), (403, 1)])
def test_attempts_at_a_download_are_bounded(server, status, attempts):
    server.faults = [status] * 10
    with pytest.raises(ConfigError, match=str(status)):
        load()
    assert len(server.asked) == attempts


def test_predicting_another_path_downloads_nothing(server):
    train("dataset=fashion_mnist dataset.path=served trainer.max_epochs=1")
    Path("pngs").mkdir()
    with pytest.raises(ConfigError, match="This run reads IDX files"):
        predictions("dataset.path=pngs")
    write("copy/raw")
    assert len(predictions("dataset.path=copy")) == len(LABELS)
    assert not server.asked and not list(Path("pngs").iterdir())


def test_offline_the_message_says_what_to_put_where(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(ConfigError) as caught:
        load(path="data")
    way_out = str(caught.value).splitlines()[1]
    assert all(name in way_out for name in (*server.sums, str(Path("data/FashionMNIST/raw"))))
