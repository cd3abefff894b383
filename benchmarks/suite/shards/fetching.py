"""JPEG shards from an object store: the bytes fetched, the speed, and the wait after a resume."""

import logging
import os
import resource
import shutil
import statistics
import time
from argparse import Namespace
from collections import Counter
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from datamod import DataPipeline
from suite.shards import peers
from suite.shards.common import show, size_of, started, write_tar
from suite.shards.peers import BATCH, MakeBatches
from suite.shards.servers import BUCKET, ObjectStore

IMAGES, SHARDS, CACHE_LIMIT, ROUNDS = 9600, 32, 200 * 10**6, 3


class Photos(NamedTuple):
    store: ObjectStore
    folder: Path
    rows: list[tuple[Path, int]]  # by class
    limit: int

    def path(self, format: str) -> str:
        return f"s3://{BUCKET}/{format}/{{00..{SHARDS - 1}}}.{format}"

    def urls(self, format: str) -> list[str]:
        return [f"{self.store.delayed}/{BUCKET}/{format}/{n:02}.{format}" for n in range(SHARDS)]


def upload_photos(options: Namespace, store: ObjectStore) -> Photos:
    files = sorted(p for p in options.photos.glob("*/*") if p.suffix.lower() in (".jpg", ".jpeg"))
    classes = sorted({file.parent for file in files})
    count = max(round(IMAGES * options.scale / SHARDS), 2) * SHARDS
    chosen = (files[n * len(files) // count] for n in range(count))
    rows = [(file, classes.index(file.parent)) for file in chosen]
    photos = Photos(store, options.folder, rows, round(CACHE_LIMIT * options.scale))
    (options.folder / "parquet").mkdir()
    for shard in range(SHARDS):
        own = range(shard * count // SHARDS, (shard + 1) * count // SHARDS)
        read = {n: {"jpg": rows[n][0].read_bytes(), "cls": b"%d" % rows[n][1]} for n in own}
        write_tar(options.folder / f"tar/{shard:02}.tar", read.items())
        table = pa.table({"jpg": [read[n]["jpg"] for n in own], "label": [rows[n][1] for n in own]})
        path = options.folder / f"parquet/{shard:02}.parquet"
        pq.write_table(table, path, row_group_size=100, use_dictionary=False, compression="none")
    _upload(photos, "tar", "parquet")
    for path in (photos.path("tar"), photos.path("parquet"), str(options.folder / "tar")):
        started(_index, path, photos.limit)()
    size, limit = size_of(options.folder / "tar") / 1e6, photos.limit / 1e6
    show("data", f"{count:,} JPEGs in {SHARDS} shards, {size:.0f} MB; cache {limit:.0f} MB")
    return photos


def _upload(photos: Photos, *folders: str) -> None:
    for file in (file for name in folders for file in (photos.folder / name).iterdir()):
        photos.store.put(f"{file.parent.name}/{file.name}", file.read_bytes())


def _pipeline(path: str, limit: int, workers: int = 2, **more: Any) -> DataPipeline:
    logging.getLogger("datamod").setLevel(logging.ERROR)
    keys = {"name": "shards", "path": path, "cache_limit": limit}
    settings = {"split": {"val": 0}, "batch_size": BATCH, "num_workers": workers} | more
    return DataPipeline(keys, transform="imagenet", **settings)


def _index(path: str, limit: int) -> None:
    _pipeline(path, limit).factory()


def _ours(path: str, limit: int, workers: int = 2, **ranks: int) -> peers.Batches:
    loader = _pipeline(path, limit, workers).loader("train", **ranks)
    return (tuple(batch.values()) for batch in _lazily(loader))


def _lazily(loader: Any) -> Any:
    """A generator expression would start the loader before the clock does."""
    yield from loader


def _empty_caches(photos: Photos) -> None:
    for block in Path(os.environ["DATAMOD_CACHE"]).rglob("*.block"):
        block.unlink()
    shutil.rmtree(photos.folder / "litdata cache", ignore_errors=True)
    photos.store.sent.value = 0


def _epoch(make: MakeBatches) -> tuple[float, float, Counter[int]]:
    """Its seconds, those of CPU in the loader's own processes, and its labels."""

    def cpu() -> float:
        kinds = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
        return sum(sum(resource.getrusage(kind)[:2]) for kind in kinds)

    batches, labels = make(), Counter[int]()
    began, used = time.perf_counter(), cpu()
    for images, own in batches:
        assert images.shape[1:] == (3, 224, 224) and images.is_floating_point()
        labels.update(own.tolist())
    return time.perf_counter() - began, cpu() - used, labels


def fetched(photos: Photos) -> None:
    """Nothing keeps the two ranks in step here, so they drift more than in training."""
    for format in ("tar", "parquet"):
        _empty_caches(photos)
        make = partial(_ours, photos.path(format), photos.limit, 1, world_size=2)
        results = [started(_epoch, partial(make, rank=rank)) for rank in range(2)]
        _require_every_row(photos, sum((result()[2] for result in results), Counter()))
        share = photos.store.sent.value / size_of(photos.folder / format)
        show("bytes", f"{share:.3f}x the data, {format}, two ranks", "1.1x", share <= 1.1)


def _require_every_row(photos: Photos, labels: Counter[int]) -> None:
    if labels != Counter(label for _, label in photos.rows):
        raise RuntimeError(f"{labels.total():,} rows came, which are not the {len(photos.rows):,}.")


def resume(photos: Photos) -> None:
    def state_late_in_the_epoch() -> Any:
        data = _pipeline(photos.path("tar"), photos.limit)
        loader = data.loader("train")
        for _ in islice(loader, round(0.9 * len(loader))):
            pass
        return data.state_dict()

    def first_batch(state: Any) -> float:
        began, data = time.perf_counter(), _pipeline(photos.path("tar"), photos.limit)
        if state:
            data.load_state_dict(state)
        next(iter(data.loader("train")))
        return time.perf_counter() - began

    def timed(state: Any) -> float:
        _empty_caches(photos)
        return started(first_batch, state)()  # type: ignore[no-any-return]

    state = started(state_late_in_the_epoch)()
    fresh, resumed = map(statistics.median, zip(*[(timed(None), timed(state)) for _ in range(5)]))
    result = f"first batch {resumed:.2f} s at 90%, fresh {fresh:.2f} s: {resumed / fresh:.2f}x"
    show("resume", result, "1.5x", resumed <= 1.5 * fresh)


def speed(photos: Photos) -> None:
    def rate(name: str, make: MakeBatches) -> float:
        _empty_caches(photos)
        seconds, cpu, labels = started(_epoch, make)()
        _require_every_row(photos, labels)
        images, sent = labels.total() / seconds, photos.store.sent.value / 1e6
        show("", f"{name:<36}{images:6.0f} images/s {cpu:5.1f} s of CPU {sent:5.0f} MB")
        return images

    paths = {"datamod, local": str(photos.folder / "tar"), "datamod, remote": photos.path("tar")}
    rounds = [
        [rate(n, partial(_ours, p, photos.limit)) for n, p in paths.items()] for _ in range(ROUNDS)
    ]
    local, remote = map(statistics.median, zip(*rounds))
    show(
        "speed",
        f"{remote:.0f} images/s, {remote / local:.0%} of local",
        "90%",
        remote >= 0.9 * local,
    )
    rates = {}
    for name, make in _peers(photos).items():
        try:
            rates[name] = rate(name, make)
        except RuntimeError as error:
            show("", f"{name} failed: {str(error).strip().splitlines()[-1]}")
    if rates:
        best = max(rates, key=rates.__getitem__)
        times = remote / rates[best]
        show("speed", f"{times:.2f}x the best peer ({best})", "1.5x", times >= 1.5)


def _peers(photos: Photos) -> dict[str, MakeBatches]:
    """Each with some settings, of which its best counts."""
    packages = ("webdataset", "litdata", "datasets")
    for name in (name for name in (*packages, "torchvision") if not find_spec(name)):
        show("", f"{name} is missing: pip install {name}")
    found: dict[str, MakeBatches] = {}
    if not find_spec("torchvision"):
        return found
    for workers in (2, 4, 8) if find_spec("webdataset") else ():
        found[f"WebDataset, {workers} workers"] = partial(
            peers.web_dataset, photos.urls("tar"), workers
        )
    for workers in (2, 4) if find_spec("datasets") else ():
        found[f"Hugging Face, {workers} workers"] = partial(
            peers.hugging_face, photos.urls("parquet"), workers
        )
    if find_spec("litdata"):
        rows = ((file.read_bytes(), label) for file, label in photos.rows)
        chunk_bytes = size_of(photos.folder / "tar") // SHARDS
        started(peers.convert_for_lit_data, photos.folder / "litdata", rows, chunk_bytes)()
        _upload(photos, "litdata")
        make = partial(
            peers.lit_data,
            f"s3://{BUCKET}/litdata",
            photos.store.secure,
            photos.folder / "litdata cache",
            photos.limit,
        )
        for workers, ahead in ((2, 2), (2, 6), (4, 3)):
            found[f"LitData, {workers} workers, {ahead} chunks ahead"] = partial(
                make, workers, ahead
            )
    return found
