import gzip
import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamod import DataLoader, DataModule, collate, models
from datamod.config.schema.files.texts import TextOptions
from datamod.datasets.cache import cache_folder
from datamod.datasets.fields.tokens import tokenising, words
from datamod.datasets.presets import text as source_module
from datamod.datasets.presets.text import TextPreset
from datamod.datasets.reader import ReadContext
from datamod.errors import ConfigError

TEXTS = ["The cat sat.", "the café", "A dog, the dog", "zebra cat"]


def jsonl(path="a.jsonl", **columns):
    rows = (json.dumps(dict(zip(columns, row))) for row in zip(*columns.values()))
    Path(path).write_text("\n".join(rows))
    return path


def labelled(texts=TEXTS):
    return jsonl(text=texts, label=["ab"[n % 2] for n in range(len(texts))])


def read(path, context=None, **keys):
    return TextPreset(TextOptions(path=path, **keys), context or ReadContext())


def state(fitted):
    return fitted["fields"]["tokens"]["state"]


def size_and_pad(source, fitted):
    tokens = source.fields(fitted)["tokens"]
    return *tokens.codes, tokens.pad


def ids(source, fitted=None):
    dataset = source.dataset(fitted or source.fit(np.arange(source.size)))
    return [dataset[row]["tokens"].tolist() for row in range(source.size)]


def spelled(source, fitted=None):
    fitted = fitted or source.fit(np.arange(source.size))
    names = ["<pad>", "<unk>", *state(fitted)["vocabulary"]]
    return [" ".join(names[id] for id in row) for row in ids(source, fitted)]


def test_the_vocabulary_comes_from_the_training_rows():
    source = read(labelled())
    fitted = json.loads(json.dumps(source.fit(np.arange(3))))
    assert state(fitted)["vocabulary"] == ["the", "dog", ",", ".", "a", "café", "cat", "sat"]
    assert ids(source, fitted)[3] == [1, 8] and size_and_pad(source, fitted) == (10, 0)
    (line,) = source.summary(fitted, {"train": np.arange(3), "val": np.array([3])})
    assert line["unseen"] == {"train": 0, "val": 0.5}
    assert source.readable(1) == {"text": "the café", "label": "b"}


@pytest.mark.parametrize(
    ("keys", "first"),
    [
        ({"vocab_size": 3}, "the <unk> <unk> <unk>"),
        ({"min_count": 2}, "the cat <unk> <unk>"),
        ({"lowercase": False}, "The cat sat ."),
        ({"max_length": 2}, "the cat"),
    ],
)
def test_the_keys_shape_the_vocabulary(keys, first):
    assert spelled(read(labelled(), **keys))[0] == first


def test_words_are_found_in_any_script():
    cases = {
        "CAFE\u0301\u00a0Привет": "café привет",
        "我爱NLP。": "我 爱 nlp 。",
        "नमस्ते दुनिया": "नमस्ते दुनिया",
        " it's\t3.5🙂\n": "it ' s 3 . 5 🙂",
        "“it’s”": '" it \' s "',
        "NA": "na",
        "007": "007",
    }
    assert spelled(read(labelled(list(cases)))) == list(cases.values())


@settings(max_examples=30)
@given(st.lists(st.text("abAé \n\u2003", max_size=12), min_size=1), st.integers(1, 200))
def test_splitting_agrees_with_python_wherever_the_chunks_end(texts, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenising, "_RUN_BYTES", chunk)
        codes, lengths, found = words.split_words(pa.array(texts), True, 3)
    expected = [text.lower().split()[:3] or [""] for text in texts]
    assert lengths.tolist() == list(map(len, expected))
    assert [found[code] for code in codes] == [word for row in expected for word in row]
    counts = Counter(word for row in expected for word in row if word)
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    assert words.count_words(found, codes) == counts
    assert not ranked or words.fit_vocabulary(counts, 6, 1)["vocabulary"] == ranked[:4]


@settings(max_examples=30)
@given(st.lists(st.text(max_size=8), min_size=1, max_size=5))
@pytest.mark.slow
def test_any_text_has_words_without_spaces(texts):
    codes, lengths, found = words.split_words(pa.array(texts), True, None)
    assert lengths.min() >= 1 and lengths.sum() == len(codes)
    assert not any(character.isspace() for word in found for character in word)


def test_batches_are_gathered_and_splits_can_use_columns():
    path = jsonl(Sentence=TEXTS * 5, Sentiment=[0, 1] * 10, author=list("abcde") * 4)
    split = {"name": "group", "by": "author"}
    data = DataModule({"name": "text", "path": path}, split=split, collate="pad")
    assert "gather" in data.train_dataloader().explain()
    assert next(iter(data.train_dataloader()))["tokens"].shape == (16, 5)
    assert len(set(data.indices("val") % 5)) == 1


@pytest.mark.parametrize("texts", [["", None, " ", "a"], [[], None, [], [3]]])
def test_a_batch_of_empty_texts_reaches_the_model(texts):
    source = read(labelled(texts))
    dataset = source.dataset(source.fit(np.arange(4)))
    batch = next(iter(DataLoader(dataset, 3, collate_fn=collate.Pad())))
    assert models.BagOfTokens(4, 2)(batch["tokens"]).isfinite().all()
    assert "3 of 4 texts are empty." in source.notes


def test_a_checkpoint_is_reused_on_a_file_without_labels():
    fitted = read(labelled(), lowercase=False, max_length=3).fit(np.arange(4))
    Path("new.txt").write_text("The new cat sat\n")
    for path in ("new.txt", jsonl(id=[1], text=["The new cat sat"])):
        source = read(path, ReadContext(fitted, ["a", "b"]), label="label")
        assert spelled(source, fitted) == ["The <unk> cat"]
        assert source.labels is None and set(source.dataset(fitted)[0]) == {"tokens"}
    source = read(jsonl(text=["cat", "a"], label=["b", None]), ReadContext(fitted, ["a", "b"]))
    assert source.labels.values[0] == 1 and source.labels.missing.tolist() == [1]
    with pytest.raises(ConfigError, match="ready token ids, but the checkpoint"):
        read(jsonl(text=[[1]]), ReadContext(fitted, ["a", "b"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n \n"])
def test_lines_read_alike_however_they_are_saved(encoding, end):
    Path("a.txt").write_bytes((end.join(TEXTS) + end).encode(encoding))
    source = read("a.txt")
    assert spelled(source) == spelled(read(labelled()))
    assert source.labels is None and source.readable(3) == {"text": "zebra cat"}


def test_a_folder_of_lines_knows_each_lines_file():
    Path("texts").mkdir()
    Path("texts/a.txt").write_text('"one, two\n')
    Path("texts/b.txt.gz").write_bytes(gzip.compress(b"three\nfour"))
    source = read("texts")
    assert spelled(source) == ['" one , two', "three", "four"]
    files = [Path(name).name for name in source.column("split.by", "file")]
    assert files == ["a.txt", "b.txt.gz", "b.txt.gz"]


def test_a_table_in_a_txt_file_needs_its_delimiter():
    Path("a.txt").write_text("text\tlabel\nhi there\ta\nbye\tb\n")
    assert "dataset.delimiter=tab" in read("a.txt").notes[0]
    assert read("a.txt", delimiter="tab").labels.classes == ["a", "b"]
    with pytest.raises(ConfigError, match=r"dataset.delimiter"):
        read("a.txt", label="label")


def test_ready_ids_are_kept_as_they_are():
    Path("a.csv").write_text('input_ids,label\n"[5, 7, 9]",a\n[],b\n2 3,a\n')
    for path in ("a.csv", jsonl(input_ids=[[5, 7, 9], [], [2, 3]], label=list("aba"))):
        source = read(path)
        assert ids(source) == [[5, 7, 9], [], [2, 3]]
        assert size_and_pad(source, source.fit(None)) == (10, 0)
        assert ids(read(path, max_length=2)) == [[5, 7], [], [2, 3]]
    source = read(jsonl(tokens=[[0, 1]]), vocab_size=50)
    assert size_and_pad(source, source.fit(None)) == (50, None) and "mask=true" in source.notes[0]


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"a": ["x"], "b": ["y"]}, {}, r"dataset.text. Choose from: a, b"),
        ({"text": ["x"], "stars": [1]}, {}, r"dataset.label.*Choose from: text, stars"),
        ({"text": ["x"]}, {"text": "txt"}, "Did you mean text"),
        ({"text": ["x"]}, {"text": "text", "label": "text"}, "both the text and the label"),
        ({"text": ["", None]}, {}, "empty in every row"),
        ({"text": ["x"]}, {"min_count": 2}, "min_count=2"),
        ({"text": ["x"]}, {"window": 8}, "dataset.window=8 has no effect"),
        ({"ids": [[1], [2, -100]]}, {}, "row 2: ids holds -100"),
        ({"ids": [[1], [2.5]]}, {}, "row 2: ids holds 2.5"),
        ({"ids": [[None, 1]]}, {}, "row 1: ids holds None"),
        ({"ids": [[2**40]]}, {}, "no token id"),
        ({"ids": ["[1 2 ... 9]"]}, {}, "not a list of token ids"),
        ({"tokens": [["a"]]}, {}, "lists of string"),
        ({"ids": [[7]]}, {"vocab_size": 7}, "Raise it to 8"),
    ],
)
def test_unusable_texts_are_refused(columns, keys, message):
    with pytest.raises(ConfigError, match=message):
        ids(read(jsonl(**columns), **keys))


def test_the_cache_serves_every_split(monkeypatch):
    path = labelled()
    cuts = [np.arange(2), np.arange(1, 4)]
    expected = [ids(source := read(path), source.fit(rows)) for rows in cuts]
    read(path, cache=True)
    entries = set(cache_folder().glob("entries/*.entry"))
    with monkeypatch.context() as patch:
        patch.setattr(source_module, "read_texts", None)
        source = pickle.loads(pickle.dumps(read(path, cache=True, vocab_size=99)))
        assert [ids(source, source.fit(rows)) for rows in cuts] == expected
    assert source.labels.values.tolist() == [0, 1, 0, 1] and source.readable(0)["label"] == "a"
    assert set(cache_folder().glob("entries/*.entry")) == entries
    assert spelled(read(path, cache=True, lowercase=False))[0] == "The cat sat ."
    assert spelled(read(labelled(["new"]), cache=True)) == ["new"]


def tokenizer(tokens=("[UNK]", "[CLS]", "[SEP]", "[PAD]", "cat", "dog")):
    pytest.importorskip("tokenizers")
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    pad = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
    pad |= {"pad_id": 3, "pad_type_id": 0, "pad_token": "[PAD]"}
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 99, "vocab": {t: n for n, t in enumerate(tokens)}}
    spec = {
        "version": "1.0",
        "truncation": cut,
        "padding": pad if "[PAD]" in tokens else None,
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 1]},
        "decoder": None,
        "model": model,
    }
    Path("model").mkdir(exist_ok=True)
    Path("model/tokenizer.json").write_text(json.dumps(spec))
    return "model"


def test_a_tokenizer_neither_pads_nor_cuts_unasked():
    path, name = labelled(["cat dog cow cat", ""]), tokenizer()
    source = read(path, tokenizer=name)
    assert ids(source) == [[1, 4, 5, 0, 4, 2], [1, 2]]
    fitted = source.fit(None)
    assert size_and_pad(source, fitted) == (6, 3)
    assert source.summary(fitted, {"train": np.arange(2)})[0]["unseen"] == {"train": 1 / 8}
    assert ids(read(path, tokenizer="model/tokenizer.json", max_length=4))[0] == [1, 4, 5, 2]
    with pytest.raises(ConfigError, match="leaves no room"):
        read(path, tokenizer=name, max_length=2)


def test_workers_pad_with_the_tokenizers_id(capfd):
    dataset = {"name": "text", "path": labelled(["cat dog", "cat"]), "tokenizer": tokenizer()}
    data = DataModule(dataset, split={"val": 0}, sampler="sequential", num_workers=1)
    assert next(iter(data.train_dataloader()))["tokens"].tolist() == [[1, 4, 5, 2], [1, 4, 2, 3]]
    assert "fork" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["model", "model/tokenizer.json"])
@pytest.mark.parametrize(
    ("file", "token"),
    [("tokenizer_config.json", "[SEP]"), ("special_tokens_map.json", {"content": "[SEP]"})],
)
def test_a_tokenizers_own_pad_token_is_used(name, file, token):
    Path(tokenizer(), file).write_text(json.dumps({"pad_token": token}))
    assert state(read(labelled(), tokenizer=name).fit(None))["pad_id"] == 2


def test_a_changed_tokenizer_is_noticed_by_the_cache_and_the_checkpoint():
    path = labelled(["cat", "dog"])
    fitted = read(path, tokenizer=tokenizer(), cache=True).fit(None)
    assert ids(read(path, ReadContext(fitted, ["a", "b"])), fitted)[0] == [1, 4, 2]
    source = read(path, tokenizer=tokenizer(["[UNK]", "[CLS]", "[SEP]", "cat"]), cache=True)
    assert ids(source)[0] == [1, 3, 2] and size_and_pad(source, source.fit(None))[1] is None
    with pytest.raises(ConfigError, match="another vocabulary"):
        read(path, ReadContext(fitted, ["a", "b"]))


@pytest.mark.parametrize("name", ["./gone", "gone.json", "a.jsonl"])
def test_a_tokenizer_that_cannot_be_loaded_is_named(name):
    pytest.importorskip("tokenizers")
    with pytest.raises(ConfigError, match=f"Cannot load dataset.tokenizer={name}"):
        read(labelled(), tokenizer=name)


@settings(max_examples=20)
@given(st.integers(1, 9), st.integers(10, 60), st.sampled_from(["a.bin", "a.npy"]))
def test_windows_predict_each_token_once(window, count, path):
    tokens = np.arange(40_000, 40_000 + count, dtype=np.uint16)
    tokens.tofile("a.bin"), np.save("a.npy", tokens.astype(">u2"))
    source = read(path, window=window, dtype="uint16")
    fitted = source.fit(None)
    loader = DataLoader(source.dataset(fitted), source.size)
    (batch,) = loader
    assert "gather" in loader.explain() and batch["tokens"].dtype == torch.int64
    assert (
        batch["label"].flatten().tolist() == tokens[1:][: (count - 1) // window * window].tolist()
    )
    assert torch.equal(batch["tokens"] + 1, batch["label"]) and batch["label"].shape[1] == window
    assert size_and_pad(source, fitted)[0] == 40_000 + count and source.labels is None


def test_windows_stay_in_their_file():
    np.arange(1, 60_000, dtype=np.uint16).tofile("a.bin")
    source = read("a.bin", dtype="uint16", cache=True)
    sent = pickle.dumps((source, source.dataset({})))
    assert len(sent) < 2000
    assert pickle.loads(sent)[1][2]["label"][0] == 258
    data = DataModule({"name": "text", "path": "a.bin", "dtype": "uint16"})
    assert (data.info.kind, data.info.vocab_size) == ("windows", 60_000)


@pytest.mark.parametrize(
    ("written", "keys", "message"),
    [
        ("u2", {}, "Set dataset.dtype"),
        ("u2", {"dtype": "uint32"}, "Check dataset.dtype"),
        ("u2", {"dtype": "int16"}, "Check dataset.dtype"),
        ("u4", {"dtype": "uint16"}, "wider dtype"),
        ("u1", {"dtype": "int64"}, "no whole number"),
        ("u2", {"dtype": "uint16", "window": 300}, "needs 301"),
        ("u2", {"dtype": "uint16", "vocab_size": 9}, "Raise it to 40300"),
        ("u2", {"dtype": "uint16", "max_length": 9}, "apply are window"),
    ],
)
def test_a_token_file_is_not_misread(written, keys, message):
    np.arange(40_000, 40_300).astype(written).tofile("a.bin")
    with pytest.raises(ConfigError, match=message):
        read("a.bin", **keys)


def test_bare_ids_under_the_name_npy_get_advice_that_helps():
    np.arange(1, 50, dtype=np.uint32).tofile("a.npy")
    with pytest.raises(ConfigError, match=r"ends in \.bin, and set dataset.dtype"):
        read("a.npy", dtype="uint32", window=4)
