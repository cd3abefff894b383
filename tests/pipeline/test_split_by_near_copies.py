import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import datamod
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset
from tests import tiny_lm
from tests.near_copies import picture, pictures, reworded, text, texts
from tests.samples import png, write_csv, write_jsonl, write_tar

BY = {"name": "group", "by": "similar", "val": 0.4}
LABELS = np.arange(40) // 2 % 2
# Pictures and texts have the same clusters, and so the same split. A seed must keep it.
VAL = [4, 5, 6, 7, 8, 9, 10, 11, 26, 27, 28, 29, 30, 31, 38, 39]


def sides(dataset, split=BY):
    pipeline = datamod.DataPipeline(dataset=dataset, split=split)
    data = pipeline.factory().data
    return {part: np.asarray(rows).tolist() for part, rows in data.rows.items()}, data.notes


def stacked():
    return np.stack([each.resize((32, 32)) for each in pictures()])


def chats():
    system = {"role": "system", "content": text(99, 100)}
    turns = [{"role": "user", "content": "what"}]
    return [{"messages": [system, *turns, {"role": "assistant", "content": t}]} for t in texts()]


def folder():
    Path("photos/all").mkdir(parents=True)
    for row, image in enumerate(pictures()):
        image.save(f"photos/all/{row:02}.png")
    return {"name": "image_folder", "path": "photos"}


def tar():
    write_tar(
        "all.tar", [(f"{row:02}.png", png(np.asarray(each))) for row, each in enumerate(pictures())]
    )
    return {"name": "shards", "path": "all.tar"}


def parquet(name):
    pq.write_table(
        pa.table({"scan": [png(np.asarray(each)) for each in pictures()]}), "all.parquet"
    )
    return {"name": name, "path": "all.parquet", "fields": {"scan": {"kind": "image", "size": 16}}}


def arrays():
    np.savez("all.npz", x=stacked(), y=LABELS)
    return {"name": "arrays", "path": "all.npz"}


def lines(name, **keys):
    write_jsonl("all.jsonl", [{"text": each} for each in texts()])
    return {"name": name, "path": "all.jsonl", **keys}


def ids():
    rows = [[int(word[1:]) for word in each.removeprefix("So, ").split()] for each in texts()]
    write_jsonl("all.jsonl", [{"input_ids": each} for each in rows])
    return {"name": "text", "path": "all.jsonl", "pack": 64}


def packing():
    tiny_lm.save_tokenizer()
    return {"tokenizer": "tiny", "pack": 2048}


def chat(name):
    write_jsonl("chats.jsonl", chats())
    fields = {"messages": {"kind": "chat", "tokenizer": packing()["tokenizer"]}}
    return {"name": name, "path": "chats.jsonl", "fields": fields}


def chat_in_csv():
    write_csv("chats.csv", ["messages"], [[json.dumps(each["messages"])] for each in chats()])
    return {"name": "chat", "path": "chats.csv", **packing()}


def slow(write):
    return pytest.param(write, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "write",
    [
        folder,
        lambda: lines("text"),
        lambda: ArrayDataset(torch.tensor(stacked()).permute(0, 3, 1, 2) / 255, LABELS),
        *map(slow, [tar, arrays, ids, chat_in_csv]),
        slow(lambda: list(zip(pictures(), LABELS))),
        slow(lambda: [{"id": f"n{n}", "body": each} for n, each in enumerate(texts())]),
        slow(lambda: parquet("table")),
        slow(lambda: parquet("shards")),
        slow(lambda: lines("shards", fields={"text": "text"})),
        slow(lambda: lines("text", cache=True)),
        slow(lambda: lines("text", **packing())),
        slow(lambda: lines("shards", **packing())),
        slow(lambda: chat("table")),
        slow(lambda: chat("shards")),
    ],
)
def test_the_split_is_the_same_wherever_the_rows_lie(write):
    rows, notes = sides(write())
    assert rows["val"] == VAL
    assert sorted(rows["train"] + rows["val"]) == list(range(40))
    assert any("40 of 40 rows have a near copy" in note for note in notes)


@pytest.mark.slow
def test_folds_keep_clusters_whole():
    rows, _ = sides(lines("text"), {"name": "kfold", "by": "similar", "fold": 1})
    assert len(rows["val"]) == 8
    assert {row ^ 1 for row in rows["val"]} == {*rows["val"]}


def test_an_own_test_part_stays_as_it_is_and_its_copies_are_left_out():
    write_jsonl("train.jsonl", [{"text": each} for each in texts()])
    write_jsonl("test.jsonl", [{"text": text(seed) + " more"} for seed in (0, 3, 50)])
    rows, notes = sides({"name": "text", "path": "t*.jsonl"})
    assert rows["test"] == [40, 41, 42]
    assert {*range(40)} - {*rows["train"], *rows["val"]} == {0, 1, 6, 7}
    assert any("are left out, as they are near copies" in note for note in notes)


def test_clusters_reach_across_the_parts_of_a_mixture():
    write_jsonl("a.jsonl", [{"text": text(seed)} for seed in range(20)])
    write_jsonl("train.jsonl", [{"text": reworded(text(19 - seed))} for seed in range(20)])
    write_jsonl("test.jsonl", [{"text": text(0) + " more"}])
    paths = {"a": "a.jsonl", "b": "t*.jsonl"}
    parts = {name: {"name": "text", "path": path} for name, path in paths.items()}
    rows, _ = sides({"name": "mixture", "parts": parts})
    assert rows["test"] == [40]
    assert sorted(rows["train"] + rows["val"]) == list(range(1, 39))
    assert rows["val"] and {39 - row for row in rows["val"]} == {*rows["val"]}


def test_a_real_column_of_that_name_is_used():
    write_jsonl("all.jsonl", [{"text": t, "Similar": n % 2} for n, t in enumerate(texts())])
    ready = ArrayDataset(image=stacked(), similar=np.arange(40) % 2)
    for dataset in ({"name": "text", "path": "all.jsonl", "label": "none"}, ready):
        assert len({row % 2 for row in sides(dataset)[0]["val"]}) == 1


def test_data_that_cannot_be_compared_is_refused():
    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, row):
            return picture(row).rotate(90 * torch.rand(1).item()), 0

    with pytest.raises(ConfigError, match="compares images or texts"):
        sides(ArrayDataset(x=np.zeros((20, 4))))
    with pytest.raises(ConfigError, match="differs from read to read"):
        sides(Augmented())
