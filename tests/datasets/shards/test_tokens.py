import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from datamod import DataPipeline
from datamod.errors import ConfigError
from tests.datasets.shards.support import WORDS, cached_bytes, pipeline, write_tokenizer

pytestmark = pytest.mark.slow


def write_rows(format, rows):
    Path("data").mkdir()
    for shard, own in enumerate((rows[:100], rows[100:])):
        if format == "parquet":
            pq.write_table(pa.Table.from_pylist(own), f"data/{shard}.parquet", row_group_size=25)
        else:
            Path(f"data/{shard}.jsonl").write_text("\n".join(map(json.dumps, own)))


def documents():
    """Row n repeats the id n + 3."""
    return [
        [n + 3] * length for n, length in enumerate(np.random.default_rng(0).integers(1, 50, 300))
    ]


def texts():
    return [" ".join(WORDS[id] for id in ids) for ids in documents()]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_tokenised_texts_give_the_batches_of_dataset_text(format):
    write_rows(format, [{"text": text, "label": n % 2} for n, text in enumerate(texts())])
    keys = {"path": "data", "tokenizer": write_tokenizer(), "max_length": 30}
    ours, theirs = (
        DataPipeline({"name": n, **keys}, batch_sampler="bucket") for n in ("shards", "text")
    )
    assert ours.info == theirs.info
    torch.testing.assert_close(list(ours.loader("train")), list(theirs.loader("train")))


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_packs_hold_each_token_of_their_split_once_within_the_limit(server, format):
    write_rows(format, [{"text": text, "n": n} for n, text in enumerate(texts())])
    keys = {"tokenizer": write_tokenizer(), "pack": 32, "cache_limit": "30kB"}
    keys |= {"block_size": "2kB"} if format == "jsonl" else {}
    data = pipeline("s3://data", keys, split={"name": "hash", "by": "n"})
    for split in ("train", "val"):
        ids = torch.cat([batch["input_ids"] for batch in data.loader(split)])
        expected = Counter(id for row in data.indices(split) for id in [*documents()[row], 1])
        assert Counter(ids[ids > 0].tolist()) == expected and ids.shape[1] == 32
        assert cached_bytes() <= 30_000
    assert data.state_dict()["train"]["fingerprint"]["sampler"].startswith("blocks(")
    batches = iter(data.loader("train"))
    next(batches)
    (resumed := pipeline("s3://data", keys, split={"name": "hash", "by": "n"})).resume(
        data.state_dict()
    )
    assert torch.equal(next(iter(resumed.loader("train")))["labels"], next(batches)["labels"])


@pytest.mark.parametrize("pack", [None, 32])
def test_a_mixture_draws_its_shards_in_blocks_and_in_their_share_of_tokens(server, pack):
    write_rows("jsonl", [{"text": text} for text in texts()])
    keys = {"name": "shards", "cache_limit": "12kB", "block_size": 500}
    parts = {name: keys | {"path": f"s3://data/{n}.jsonl"} for n, name in enumerate("ab")}
    mixture = {"name": "mixture", "parts": parts, "tokenizer": write_tokenizer(), "pack": pack}
    shares = {"name": "mixture", "shares": {"a": 1, "b": 2}}
    data = DataPipeline(mixture, sampler=shares, split={"val": 0}, num_workers=0)
    ids = torch.cat([b["input_ids" if pack else "tokens"].flatten() for b in data.loader("train")])
    assert (ids[ids > 2] < 103).float().mean() == pytest.approx(1 / 3, abs=0.05)
    assert data.state_dict()["train"]["fingerprint"]["sampler"].count("blocks(") == 2


def test_ready_labels_are_packed_and_padded_with_their_ids():
    rows = [
        {"input_ids": ids, "labels": [-100] * 2 + ids[2:]} for ids in documents() if len(ids) > 2
    ]
    write_rows("parquet", rows)
    for keys in ({}, {"pack": 64}):
        data = pipeline("data", keys, batch_size=50)
        trained = [batch["labels"][batch["labels"] != -100] for batch in data.loader("train")]
        assert sorted(torch.cat(trained).tolist()) == [id for r in rows for id in r["labels"][2:]]
        assert data.info.vocab_size == rows[-1]["input_ids"][0] + 1


def test_keys_for_tokens_are_refused_without_them():
    write_rows("jsonl", [{"text": text} for text in texts()])
    with pytest.raises(ConfigError, match=r"dataset\.pack is for tokens"):
        pipeline("data", {"pack": 8}).factory()


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_counting_tokens_leaves_none_for_the_first_epoch_to_tokenise(monkeypatch, format):
    write_rows(format, [{"text": text} for text in texts()])
    keys = {"name": "shards", "path": "data", "tokenizer": write_tokenizer(), "pack": 64}
    loader = DataPipeline(keys, split={"val": 0}, num_workers=0).loader("train")
    monkeypatch.setattr("datamod.datasets.fields.text.tokenised", None)
    ids = torch.cat([batch["input_ids"].flatten() for batch in loader])
    assert Counter(ids[ids > 2].tolist()) == Counter(id for ids in documents() for id in ids)
