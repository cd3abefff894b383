"""Pairs, tags and target texts, against the tokenizer and the collators of transformers."""

import json
import random
from pathlib import Path

import pytest

import datamod
from datamod.errors import ConfigError
from tests import samples, tiny_encoders, tiny_lm

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.slow

TAGS = ["O", "PER", "LOC"]  # not in sorted order
FORMS = [
    "table.jsonl",
    "table.csv",
    "table.parquet",
    "shards.jsonl",
    "shards.parquet",
    "hub",
    "big",
]


def sentences(count, seed=0):
    draw = random.Random(seed)
    words = [*tiny_encoders.WORDS, "cats", "redish", "cat's", 'a"b', "zebra", "\u200b"]
    return [["a", *draw.choices(words, k=draw.randrange(7))] for _ in range(count)]


def stored(form, rows, monkeypatch, features=None):
    """The dataset's keys, for these rows in one form."""
    table = datasets.Dataset.from_list(rows, features=features)
    name, _, suffix = form.partition(".")
    if form == "big":
        monkeypatch.setattr("datamod.datasets.rows.huggingface.rows.MAX_HELD_BYTES", 0)
    if not suffix:
        table.save_to_disk(form)
        return {"name": "huggingface", "path": form}
    write = {"jsonl": "to_json", "csv": "to_csv", "parquet": "to_parquet"}[suffix]
    for number in range(2):
        getattr(table.shard(2, number, contiguous=True), write)(f"{name}/{number}.{suffix}")
    return {"name": name, "path": f"{name}/*.{suffix}"}


def module(source, fields, **settings):
    source = {"name": "table", "path": source} if isinstance(source, list) else source
    dataset = source | {"fields": fields} | settings.pop("dataset", {})
    return datamod.DataModule(dataset, split={"val": 0}, shuffle=False, batch_size=64, **settings)


def batch_of(data):
    (batch,) = data.train_dataloader()
    assert {str(each.dtype) for each in batch.values()} == {"torch.int64"}
    return {name: each.tolist() for name, each in batch.items()}


def collated(collator, features):
    return {name: each.tolist() for name, each in collator(features).items()}


def text(**keys):
    return {"kind": "text", "tokenizer": "tiny", **keys}


def tagged(tokenizer, words, tags, **cutting):
    """As the examples of transformers align them."""
    features = []
    for row, numbers in zip(words, tags):
        each = tokenizer(row, is_split_into_words=True, **cutting)
        ids = each.word_ids()
        labels = [-100 if n in (None, m) else numbers[n] for n, m in zip(ids, [None, *ids])]
        features.append({**each, "labels": labels})
    return collated(transformers.DataCollatorForTokenClassification(tokenizer), features)


@pytest.fixture(autouse=True)
def folders():
    Path("table").mkdir(), Path("shards").mkdir()


@pytest.mark.parametrize(("form", "side"), [*((f, "right") for f in FORMS), (FORMS[3], "left")])
def test_a_pair_is_what_the_tokenizer_makes_of_it(form, side, monkeypatch):
    tokenizer = tiny_encoders.tokenizer(padding_side=side, truncation_side=side)
    first, second = ([" ".join(each) for each in sentences(20, seed)] for seed in (1, 2))
    second[3] = ""
    source = stored(form, [{"a": a, "b": b} for a, b in zip(first, second)], monkeypatch)
    data = module(source, {"input_ids": text(columns=["a", "b"], max_length=12)})
    expected = tokenizer(first, second, truncation=True, max_length=12, padding=True)
    assert batch_of(data) == dict(expected) and 1 in expected["token_type_ids"][0]


@pytest.mark.parametrize("form", FORMS)
def test_tags_sit_on_first_tokens_and_keep_the_names_that_the_files_give(form, monkeypatch):
    tokenizer, words = tiny_encoders.tokenizer(), sentences(20)
    tags = [[(len(word) + n) % 3 for n, word in enumerate(row)] for row in words]
    kinds = {"words": datasets.Value("string"), "ner": datasets.ClassLabel(names=TAGS)}
    features = datasets.Features({name: datasets.Sequence(each) for name, each in kinds.items()})
    rows = [{"words": a, "ner": b} for a, b in zip(words, tags)]
    source = stored(form, rows, monkeypatch, features)
    data = module(source, {"input_ids": text(column="words", tags="ner", max_length=9)})
    assert batch_of(data) == tagged(tokenizer, words, tags, truncation=True, max_length=9)
    assert form == "big" or "not declared safe" not in data.train_dataloader().explain()
    assert data.info.classes == ([0, 1, 2] if form.endswith(("jsonl", "csv")) else TAGS)


@pytest.mark.parametrize("spell", [list, " ".join, str, json.dumps])
def test_named_tags_are_sorted_and_a_word_keeps_its_space_for_a_tokenizer_of_bytes(spell):
    from tokenizers.pre_tokenizers import ByteLevel

    tiny_lm.save_tokenizer()
    tokenizer, words = tiny_lm.tokenizer(), sentences(9)
    tokenizer.backend_tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=True)
    tags = [[len(word) % 3 for word in row] for row in words]
    named = [[sorted(TAGS)[tag] for tag in row] for row in tags]
    rows = [{"words": spell(a), "ner": spell(b)} for a, b in zip(words, named)]
    data = module(rows, {"input_ids": text(column="words", tags="ner")})
    assert batch_of(data) == tagged(tokenizer, words, tags) and data.info.classes == sorted(TAGS)


@pytest.mark.parametrize("form", FORMS)
def test_a_target_text_is_padded_as_for_seq2seq_and_a_blank_one_is_dropped(form, monkeypatch):
    tokenizer = tiny_encoders.tokenizer()
    first, second = ([" ".join(each) for each in sentences(20, seed)] for seed in (1, 2))
    second[3] = " "
    source = stored(form, [{"a": a, "b": b} for a, b in zip(first, second)], monkeypatch)
    target = {"kind": "text", "column": "b", "max_length": 6}
    data = module(source, {"input_ids": text(column="a", prefix="say "), "labels": target})
    features = [
        {
            **tokenizer(f"say {a}"),
            "labels": tokenizer(text_target=b, truncation=True, max_length=6)["input_ids"],
        }
        for a, b in zip(first, second)
        if b.strip()
    ]
    assert batch_of(data) == collated(transformers.DataCollatorForSeq2Seq(tokenizer), features)


def test_the_parts_of_a_mixture_number_their_tags_alike():
    tiny_encoders.tokenizer()
    fields = {"input_ids": text(column="words", tags="ner")}
    parts = {
        tag: {"name": "table", "fields": fields, "path": samples.write_jsonl(f"{tag}.jsonl", [row])}
        for tag in ("PER", "LOC")
        for row in [{"words": ["in", "paris"], "ner": ["O", tag]}]
    }
    data = datamod.DataModule({"name": "mixture", "parts": parts}, split={"val": 0})
    found = [[data.info.classes[n] for n in row[1:3]] for row in batch_of(data)["labels"]]
    assert sorted(found) == [["O", "LOC"], ["O", "PER"]]


ROWS = [{"a": "a cats", "b": "the <dog>", "ner": "O PER", "short": "O", "deep": [["O"], ["O"]]}] * 4


@pytest.mark.parametrize(
    ("keys", "pack", "message"),
    [
        (text(columns=["a", "b"]), 16, "is a pair of texts.\nRemove it"),
        (text(column="a", tags="ner"), 16, "is words with tags.\nRemove it"),
        ({"kind": "text", "columns": ["a", "b"]}, None, "which needs a tokenizer"),
        (text(columns=["a"]), None, "is no pair of texts"),
        (text(columns=["a", "b"], tags="ner"), None, "has both columns and tags"),
        (text(columns=["a", "b"], max_length=3), None, "no room beside the 3 tokens"),
        (text(column="a", tags="short"), None, "row 0: there are 2 words in a, but 1 tags"),
        (text(column="a", tags="deep"), None, "Give a flat list"),
    ],
)
def test_what_has_no_meaning_is_refused(keys, pack, message):
    tiny_encoders.tokenizer()
    with pytest.raises(ConfigError, match=f"(?i){message}"):
        module(ROWS, {"input_ids": keys}, dataset={"pack": pack}).setup("fit")


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"input_ids": text(columns=["a", "b"])}, ["[CLS] a cats [SEP]<", ">the [UNK] dog"]),
        ({"input_ids": text(column="a", tags="ner")}, [">cats<small><mark>PER</mark>"]),
        ({"input_ids": text(column="b"), "labels": text(column="a")}, ["<mark>[CLS] a cats"]),
    ],
)
def test_inspect_shows_the_texts_side_by_side_and_the_tags_under_their_words(fields, shown):
    tiny_encoders.tokenizer()
    page = module(ROWS, fields).inspect().to_html()
    assert all(each in page for each in shown)
