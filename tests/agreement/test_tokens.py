"""The same texts or token ids, in every form that can hold them, give the same samples."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamod import DataPipeline
from datamod.errors import ConfigError

IGNORED, PAD, END = -100, 0, 1
WIDTH = 12  # of a pack
READERS = {
    "jsonl": ("text", "chat", "shards"),
    "parquet": ("text", "chat", "shards"),
    "csv": ("text", "chat"),
    "saved": ("huggingface",),
}


def forms(rows, *readers):
    """Writes the rows in each format, and gives the dataset's keys for each of the readers."""
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet", row_group_size=len(rows))
    with open("rows.csv", "w", newline="") as file:
        table = csv.DictWriter(file, rows[0], quoting=csv.QUOTE_ALL)
        table.writeheader()
        for row in rows:
            table.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    if "huggingface" in readers:
        pytest.importorskip("datasets").Dataset.from_list(rows).save_to_disk("rows.saved")
    return [
        {"name": name, "path": f"rows.{format}"}
        for format, names in READERS.items()
        for name in names
        if name in readers
    ]


def data_of(keys):
    return DataPipeline(keys, split={"val": 0}).factory().data


def samples(keys):
    """The training samples, without the padding that a mask in them marks."""
    data = data_of(keys)
    found = []
    for sample in (data.dataset[row] for row in data.rows["train"]):
        ids = sample[data.field_name("input")]
        is_real = sample.get("attention_mask", np.ones(len(ids))) != 0
        if "labels" in sample:
            assert (sample["labels"][~is_real] == IGNORED).all()
            found.append((ids[is_real].tolist(), sample["labels"][is_real].tolist()[1:]))
        else:
            found.append(ids[is_real].tolist())
    return found


def packed_samples(keys):
    """Each piece of each pack, with its labels after the first, in sorted order."""
    packs, found = data_of(keys | {"pack": WIDTH}).regrouped.dataset, []
    for pack in map(packs.__getitem__, range(len(packs))):
        starts = np.flatnonzero(pack["position_ids"] == 0)
        assert (pack["labels"][starts] == IGNORED).all() and (pack["labels"] != IGNORED).any()
        pieces = zip(*(np.split(pack[name], starts[1:]) for name in ("input_ids", "labels")))
        found += [(ids.tolist(), labels.tolist()[1:]) for ids, labels in pieces if ids[0] != PAD]
    return sorted(found)


def draw_answers(random, count=16):
    """Ids and their labels. Some have no answer, and some none within a pack's width."""
    drawn = []
    for prompt, answer in zip(random.integers(2, 15, count), random.integers(0, 5, count)):
        ids = random.integers(2, 500, prompt + answer).tolist()
        drawn.append((ids, [IGNORED] * prompt + ids[prompt:]))
    return drawn


def padded(row, random):
    """On one side, with a loss on the padding wherever the row can ask for one."""
    count, is_left = int(random.integers(4)), random.random() < 0.5
    row = row | {"attention_mask": [1] * len(row["input_ids"])}
    fills = {name: [1 if name.endswith(("mask", "masks")) else PAD] * count for name in row}
    fills["attention_mask"] = [0] * count
    return {name: fills[name] + v if is_left else v + fills[name] for name, v in row.items()}


def with_targets(drawn, width=None):
    cut = ((ids[:width], labels[1:width]) for ids, labels in drawn)
    return [(ids, labels) for ids, labels in cut if set(labels) != {IGNORED}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "columns"),
    list(
        enumerate([["labels"], ["completion_mask"], ["labels", "assistant_masks"], ["loss_mask"]])
    ),
)
def test_ready_ids_have_loss_on_their_answers_only(seed, columns):
    random = np.random.default_rng(seed)
    drawn, rows = draw_answers(random), []
    for ids, labels in drawn:
        mask = [(bool if seed == 3 else int)(label != IGNORED) for label in labels]
        row = dict.fromkeys(columns, mask) | {"input_ids": ids}
        if "labels" in columns:
            row["labels"] = labels if len(columns) == 1 else ids
        rows.append(padded(row, random) if seed < 3 else row)
    for keys in forms(rows, "chat", "shards", "huggingface"):
        if seed == 3 and keys["path"] == "rows.csv":  # its lists hold numbers only
            continue
        assert samples(keys) == with_targets(drawn), keys
        assert packed_samples(keys) == sorted(with_targets(drawn, WIDTH)), keys
    for read in (samples, packed_samples):
        with pytest.raises(ConfigError, match="trains on every token"):
            read({"name": "text", "path": "rows.jsonl"})


def test_padded_documents_are_the_documents():
    random = np.random.default_rng(0)
    documents = [random.integers(2, 500, n).tolist() for n in random.choice([2, 5, 12, 17], 16)]
    rows = [padded({"input_ids": ids}, random) for ids in documents]
    pieces = [ids[at : at + WIDTH] for ids in documents for at in range(0, len(ids), WIDTH)]
    for keys in forms(rows, "text", "chat", "shards", "huggingface"):
        if keys["name"] == "chat":
            keys["train_on"] = "all"
        else:
            assert samples(keys) == documents, keys
        assert packed_samples(keys) == sorted((ids, ids[1:]) for ids in pieces), keys


@pytest.mark.slow
@pytest.mark.parametrize("column", ["seq_lengths", "cu_seqlens", "position_ids", "attention_mask"])
def test_rows_that_are_packed_already_keep_their_samples_apart(column):
    random, rows, documents = np.random.default_rng(0), [], []
    for count in random.integers(1, 5, 8):
        lengths = random.integers(2, 8, count)
        documents += (own := [random.integers(2, 500, n).tolist() for n in lengths])
        row = {"input_ids": [*np.concatenate(own).tolist(), PAD, PAD]}
        row["attention_mask"] = [1] * lengths.sum() + [0, 0]
        row[column] = {
            "seq_lengths": lengths.tolist(),
            "cu_seqlens": [0, *lengths.cumsum().tolist(), len(row["input_ids"])],
            "position_ids": [at for n in (*lengths, 2) for at in range(n)],
            "attention_mask": [*np.arange(1, count + 1).repeat(lengths).tolist(), 0, 0],
        }[column]
        rows.append(row)
    for keys in forms(rows, "text", "chat", "shards", "huggingface"):
        keys |= {"train_on": "all"} if keys["name"] == "chat" else {}
        with pytest.raises(ConfigError, match="is packed already"):
            samples(keys)
        assert packed_samples(keys) == sorted((ids, ids[1:]) for ids in documents), keys


def test_shifted_labels_are_refused():
    rows = [{"input_ids": [5, 6, 7, n], "labels": [IGNORED, 7, n, IGNORED]} for n in range(8, 12)]
    for keys in forms(rows, "chat", "shards", "huggingface"):
        with pytest.raises(ConfigError, match="the token 6 has the label 7"):
            samples(keys)


def test_a_class_for_each_token_is_kept():
    row = {
        "input_ids": [5, 6, 7, PAD],
        "labels": [2, 0, 1, IGNORED],
        "attention_mask": [1, 1, 1, 0],
    }
    for keys in forms([row] * 4, "shards", "huggingface"):
        assert samples(keys) == [([5, 6, 7], [0, 1])] * 4, keys


def test_texts_have_the_ids_that_the_tokenizer_gives():
    tokenizers = pytest.importorskip("tokenizers")
    words = ["<pad>", "</s>", "<s>", "?", "a", "b,", '"c"', "é", "猫"]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 2)]
    )
    tokenizer.save("tokenizer.json")
    random = np.random.default_rng(0)
    texts = [
        random.choice([" ", "\n", " \t"]).join(random.choice([*words[4:], "new"], count))
        for count in random.integers(1, WIDTH - 1, 24)
    ]
    expected = [tokenizer.encode(text).ids for text in texts]
    for keys in forms([{"text": text} for text in texts], "text", "shards"):
        keys["tokenizer"] = "tokenizer.json"
        assert samples(keys) == expected, keys
        assert samples(keys | {"max_length": 4}) == [ids[:4] for ids in expected], keys
        assert packed_samples(keys) == sorted(([*ids, END], [*ids[1:], END]) for ids in expected)
