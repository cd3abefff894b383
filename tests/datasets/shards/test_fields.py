"""Declared fields on shards. tests/agreement compares them with those on other rows."""

import pickle

import numpy as np
import pytest
import torch

from datamod import DataPipeline
from tests import samples
from tests.datasets.shards.support import data_bytes, pipeline, write_lines, write_tokenizer
from tests.samples import png, write_tar


def test_an_image_and_its_caption_are_fetched_once_and_go_to_workers(server):
    members = []
    for row in range(20):
        members.append((f"{row}.png", png(np.full((2, 2), row, np.uint8))))
        members.append((f"{row}.txt", f"w{row} w1".encode()))
    write_tar("data/a.tar", members)
    fields = {
        "png": {"kind": "image", "size": 2, "range": [0, 255]},
        "txt": {"kind": "text", "tokenizer": write_tokenizer()},
    }
    dataset = pipeline(server.url("http", "data/a.tar"), {"fields": fields}).factory().data.dataset
    server.await_fetches()
    server.sent.clear()
    found = [(int(s["png"].max()), s["txt"].tolist()) for s in pickle.loads(pickle.dumps(dataset))]
    assert found == [(row, [row + 3, 4]) for row in range(20)]
    assert sum(server.sent) <= data_bytes()


def test_the_shard_and_a_filtered_column_can_be_kept():
    for name in "ab":
        write_lines(f"data/{name}.jsonl", [{"x": [n], "n": n} for n in range(3)])
    keys = {"fields": {"x": "array"}, "keep": ["shard", "n"], "where": {"n": {"min": 2}}}
    (batch,) = pipeline("data", keys, shuffle=False).loader("train")
    assert (batch["shard"], batch["n"].tolist()) == (["a.jsonl", "b.jsonl"], [2, 2])


@pytest.mark.slow
@pytest.mark.parametrize("pack", [None, 200])
def test_conversations_give_the_batches_of_dataset_chat(pack):
    pytest.importorskip("transformers")
    keys = dict(each.removeprefix("dataset.").split("=") for each in samples.chat().split())
    fields = {"messages": {"kind": "chat", "tokenizer": keys["tokenizer"]}}
    shards = {"name": "shards", "path": keys["path"], "fields": fields, "pack": pack}
    ours, theirs = (
        DataPipeline(dataset, num_workers=0)
        for dataset in (shards, keys | {"name": "chat", "pack": pack})
    )
    torch.testing.assert_close(list(ours.loader("train")), list(theirs.loader("train")))
