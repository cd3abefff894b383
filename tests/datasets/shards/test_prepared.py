"""Each file is read once to prepare it, and any machine starts from the results."""

import os
import pickle
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamod.datasets import tasks
from datamod.datasets.fields import text
from datamod.datasets.rows.base import Rows
from datamod.datasets.shards.rows import ShardRows
from datamod.errors import ConfigError
from tests.datasets.shards.support import WORDS, pipeline, whole, write_lines, write_tokenizer
from tests.samples import write_tar


def write(number, format="jsonl", count=60):
    random = np.random.default_rng(number)
    texts = [" ".join(random.choice(WORDS[3:], n)) for n in random.integers(1, 40, count)]
    Path("data").mkdir(exist_ok=True)
    path = f"data/{number}.{format}"
    if format == "parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=20)
    elif format == "tar":
        write_tar(path, [(f"{n}.txt", each.encode()) for n, each in enumerate(texts)])
    else:
        write_lines(path, [{"text": each} for each in texts])


def packed(path="data", split="hash", **keys):
    keys = {"tokenizer": write_tokenizer(), "pack": 32, "index": "shared/index"} | keys
    return pipeline(path, keys, split=split, batch_size=1000)


def packs(data):
    return [next(iter(data.loader(split)))["input_ids"].tolist() for split in ("train", "val")]


def results(place="shared/index"):
    return {path.name: path.read_bytes() for path in Path(place).glob("*/*")}


@pytest.fixture
def tokenised(monkeypatch):
    """The number of texts in each call."""
    counts, original = [], text.tokenised

    def counting(tokenizer, texts, end_id=None):
        counts.append(len(texts))
        return original(tokenizer, texts, end_id)

    monkeypatch.setattr(text, "tokenised", counting)
    return counts


@pytest.fixture
def new_machine(monkeypatch):
    names = iter(range(100))
    return lambda: monkeypatch.setenv("DATAMOD_CACHE", f"machine {next(names)}")


def shards_read(server):
    gets = [path for method, path, _ in server.requests if method == "GET"]
    server.requests.clear()
    return sorted(Path(path).stem for path in gets if path.startswith("/data/"))


@pytest.mark.parametrize("format", ["jsonl", "tar", "parquet"])
def test_a_file_is_tokenised_once_for_all_machines(format, tokenised, new_machine):
    write(0, format)
    write(1, format)
    expected = packs(packed())
    assert sum(tokenised) == 120
    new_machine()
    (data := packed()).loader("train")
    assert sum(tokenised) == 120
    assert packs(data) == expected


def test_a_new_file_or_split_costs_no_other_file_a_read(server, new_machine):
    write(0)
    write(1)
    packed("s3://data").loader("train")
    assert shards_read(server) == ["0", "0", "1"]  # the first rows tell what to tokenise
    write(2)
    new_machine()
    packed("s3://data").loader("train")
    assert shards_read(server) == ["0", "2"]
    data = packed("s3://data", {"val": 0.3}, pack=48)
    data.loader("train")
    assert shards_read(server) == []
    assert packs(data) == packs(packed("s3://data", {"val": 0.3}, pack=48, index=None))


def test_the_results_are_the_same_in_any_order_and_from_pickled_tasks(new_machine):
    def backwards(work):
        for task in reversed(work.tasks):
            yield task, tasks.attempt(pickle.loads(pickle.dumps(task)))

    for number, count in enumerate((60, 0, 700)):
        write(number, count=count) if count else Path("data/1.jsonl").touch()
    expected = packs(packed())
    new_machine()
    with tasks.using(backwards):
        assert packs(packed(index="other")) == expected
    assert results("other") == results()


def test_a_failure_keeps_the_work_on_the_other_files(tokenised):
    write(0)
    Path("data/1.jsonl").write_text('{"text": "w1"}\n{"text": "w')
    with pytest.raises(ConfigError, match=r"1 of 2 files(.|\n)*1\.jsonl is damaged"):
        packed().loader("train")
    tokenised.clear()
    write(1, count=7)
    packed().loader("train")
    assert sum(tokenised) == 7


def test_a_place_that_can_only_be_read_serves_what_it_has(server, tokenised, new_machine):
    write(0)
    expected, place = packs(packed()), server.url("http", "shared/index")
    new_machine()
    tokenised.clear()
    (data := packed(index=place)).loader("train")
    assert not tokenised and packs(data) == expected
    write(1, count=9)
    tokenised.clear()
    (data := packed(index=place)).loader("train")
    assert sum(tokenised) == 9 and "for this machine alone" in str(data.factory().data.notes)
    assert packs(data) == packs(packed(index=None))


def test_an_index_at_a_url_is_written_and_serves_a_copy(tmp_path, tokenised, new_machine):
    write(0)
    expected = packs(packed(index=(place := f"memory://{tmp_path}/index")))
    shutil.copytree("data", "copy", copy_function=shutil.copy)
    new_machine()
    tokenised.clear()
    (data := packed("copy", index=place)).loader("train")
    assert not tokenised and packs(data) == expected


@pytest.mark.parametrize("lost", ["files", "merged"])
def test_damaged_results_are_made_again(lost, new_machine):
    write(0)
    expected, before = packs(packed()), results()
    for path in Path("shared/index", lost).glob("*"):
        if not path.name.startswith("copies"):
            path.write_bytes(path.read_bytes()[:-20])
    new_machine()
    assert packs(packed()) == expected
    assert before.items() <= results().items()
    for path in Path(os.environ["DATAMOD_CACHE"]).glob("*/*/unpacked/*"):
        path.write_bytes(b"")
    assert packs(packed()) == expected


def test_a_deleted_index_is_written_again():
    write(0)
    packed().loader("train")
    before = results()
    shutil.rmtree("shared")
    packed().loader("train")
    assert results() == before


def test_a_column_that_only_a_new_file_has_kept_is_read_from_all():
    rows = [{"x": [n / 2], "user": n % 5} for n in range(20)]
    write_lines("data/a.jsonl", rows)
    whole("data")
    write_lines("data/b.jsonl", rows)
    held = pipeline("data", split={"name": "group", "by": "user"}).indices("val")
    assert len(held) == 8 and len(set(held % 5)) == 1


def test_a_place_that_is_no_index_is_refused():
    write(0)
    with pytest.raises(ConfigError, match="is a file, and no index"):
        packed(index="data/0.jsonl").loader("train")
    packed().loader("train")
    Path("shared/index/datamod-index.json").write_text('{"version": 99, "id": ""}')
    with pytest.raises(ConfigError, match="of a newer release"):
        packed().loader("train")


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{"columns": ["size", "sort"]}, {"fields": {"text": {"kind": "text"}}}], ids=str
)
def test_fitting_is_a_task_for_each_file(keys, server, new_machine):
    def add(number):
        words = np.random.default_rng(number).choice(WORDS[3:], (40, 4))
        rows = [{"size": n * number, "sort": f"s{number}"} for n in range(40)]
        rows = rows if "columns" in keys else [{"text": " ".join(each)} for each in words]
        write_lines(f"data/{number}.jsonl", rows)

    def fitted(path=f"{server.endpoint}/data/", **more):
        new_machine()
        return pipeline(path, keys | more, split="hash").factory().data.fitted["fields"]

    Path("data").mkdir()
    for number in range(3):
        add(number)
    first = fitted(index="index")
    shards_read(server)
    assert fitted(index="index") == first and set(shards_read(server)) <= {"0", "data"}
    add(3)
    grown = fitted(index="index")
    assert set(shards_read(server)) <= {"0", "3", "data"}  # the first rows tell the fields
    with patch.object(ShardRows, "tallied", Rows.tallied):  # one pass over all blocks
        assert first != grown == fitted("data")


def test_a_file_that_the_tokenizer_fails_on_is_named_and_alone_read_again(monkeypatch, tokenised):
    def failing(tokenizer, texts, end_id=None):
        if len(texts) == 7:
            raise ConfigError("It is too odd.")
        return counting(tokenizer, texts, end_id)

    counting = text.tokenised
    write(0), write(1, count=7)
    with monkeypatch.context() as patches, pytest.raises(ConfigError, match=r"1\.jsonl: It is"):
        patches.setattr(text, "tokenised", failing)
        packed().loader("train")
    packed().loader("train")
    assert tokenised == [60, 7]


def test_a_task_does_not_grow_with_the_number_of_files():
    def measuring(work):
        sizes.append(len(pickle.dumps(work.tasks[0])))
        yield from tasks.on_threads(work)

    sizes = []
    for files in (2, 12):
        for number in range(files):
            write(number, count=10)
        packed(index=f"index{files:02}").loader("train")
        with tasks.using(measuring):  # they are tokenised again, and then packed
            packed(index=f"index{files:02}", end_token=WORDS[5]).loader("train")
    assert len(sizes) == 4 and abs(sizes[3] - sizes[1]) < 100


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "tar", "parquet"])
@pytest.mark.parametrize("folder", ["data", "copy"])
def test_other_bytes_of_the_same_name_size_and_time_are_indexed_again(format, folder, new_machine):
    def labelled(folder, labels):
        Path(folder).mkdir(exist_ok=True)
        path = f"{folder}/0.{format}"
        rows = [{"x": [n / 2], "label": label} for n, label in enumerate(labels)]
        if format == "parquet":  # the footer is the same for both
            pq.write_table(pa.Table.from_pylist(rows), path, compression=None, use_dictionary=False)
        elif format == "tar":
            ends = ("txt", "cls")
            write_tar(path, [(f"{n}.{e}", b"%d" % c) for n, c in enumerate(labels) for e in ends])
        else:
            write_lines(path, rows)
        os.utime(path, (1e9, 1e9))
        return whole(folder, {"index": "index"})["label"].tolist()

    assert labelled("data", [0, 0, 1, 1]) == [0, 0, 1, 1]
    assert labelled(folder, [1, 0, 1, 0]) == [1, 0, 1, 0]
    new_machine()
    assert labelled(folder, [0, 1, 1, 0]) == [0, 1, 1, 0]


def test_a_copy_with_other_texts_gets_packs_of_its_own():
    write(0), write(1)
    expected = packs(packed())
    shutil.copytree("data", "copy")
    path = Path("copy/0.jsonl")
    path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    assert expected != packs(packed("copy")) == packs(packed("copy", index=None))


@pytest.mark.parametrize("format", ["jsonl", "tar", "parquet"])
def test_a_first_file_without_rows_costs_no_second_pass(format):
    def noting(work):
        titles.append(work.title.split()[0])
        yield from tasks.on_threads(work)

    titles = []
    write(0, format, count=0), write(1, format)
    if format == "jsonl":
        Path("data/0.jsonl").write_text("\n")
    with tasks.using(noting):
        packed().loader("train")
    assert titles == ["Indexing", "Packing"]


def test_the_tokenizer_is_loaded_once():
    write(0)
    load = text.TextTokenizer._load
    with patch.object(text.TextTokenizer, "_load", autospec=True, side_effect=load) as loading:
        packs(packed())
    assert loading.call_count == 1
