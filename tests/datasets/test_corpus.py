import gzip
import json
import pickle
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import csv, feather, parquet

from datamod import DataPipeline
from datamod.datasets.cache import cache_folder, cached, fill_in_order
from datamod.datasets.regrouping.windows import cut_windows
from datamod.datasets.tables.io import runs
from datamod.errors import ConfigError, StateError
from datamod.inspection.report import inspect_data
from datamod.sources import Ragged

tokenizers = pytest.importorskip("tokenizers")

END, WORDS = 1, ["<unk>", "</s>", "<s>", "café", *(f"w{n}" for n in range(4, 400))]
# Each token is there once, so it tells which document it is from.
DOCUMENTS = [each.tolist() for each in np.split(np.arange(3, 303), np.arange(2, 300, 5))]
TEXTS = [" ".join(WORDS[id] for id in each) for each in DOCUMENTS]


def save_tokenizer(words=WORDS, template=None):
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if template:
        special = [("</s>", 1), ("<s>", 2)]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template, None, special)
    tokenizer.save("tokenizer.json")


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(runs, "RUN_BYTES", 300)
    monkeypatch.setattr("datamod.datasets.fields.tokens.tokenising._RUN_BYTES", 150)
    save_tokenizer()
    Path("a.txt").write_text("\n".join(TEXTS), "utf-8")


def pipeline(path="a.txt", split=None, **keys):
    keys = {"name": "text", "path": path, "tokenizer": "tokenizer.json", "window": 8} | keys
    return DataPipeline(keys, split=split or {"val": 0}, sampler="sequential", batch_size=4)


def documents(*arguments, **keys):
    dataset = pipeline(*arguments, **{"window": 1} | keys).factory().data.dataset
    return [sample["tokens"].tolist() for sample in dataset]


def jsonl(path="a.jsonl", **columns):
    rows = (json.dumps(dict(zip(columns, row))) for row in zip(*columns.values()))
    Path(path).write_text("\n".join(rows))
    return path


def joined(loader, field):
    return torch.cat([batch[field].flatten() for batch in loader]).tolist()


def test_each_splits_documents_are_joined_with_the_end_token_and_cut():
    data = pipeline(split={"val": 0.3, "test": 0.1})
    for split in ("train", "val", "test"):
        stream = [id for row in data.indices(split) for id in [*DOCUMENTS[row], END]]
        kept = (len(stream) - 1) // 8 * 8
        assert joined(data.loader(split), "tokens") == stream[:kept]
        assert joined(data.loader(split), "label") == stream[1 : kept + 1]
        assert data.info.sizes[split] == kept // 8
    assert (data.info.kind, data.info.vocab_size) == ("windows", 400)
    assert not inspect_data(data.factory()).findings
    sent = pickle.loads(pickle.dumps(data))
    assert joined(sent.loader("val"), "label") == joined(data.loader("val"), "label")


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans())), st.integers(1, 7))
def test_windows_follow_any_choice_of_documents(rows, width):
    lengths, is_held_out = map(np.array, zip((8, False), *rows, (8, True)))
    ragged = Ragged.from_flat(np.arange(lengths.sum()), lengths)
    parts = {"train": np.flatnonzero(~is_held_out), "val": np.flatnonzero(is_held_out)}
    groups = cut_windows(ragged, 99, parts, width)
    windows = groups.dataset({})
    for part, own in parts.items():
        stream = np.concatenate([ragged[row] for row in own]).tolist()
        labels = [id for row in groups.parts[part] for id in windows[row]["label"]]
        assert labels == stream[1 : len(stream) - groups.counts[part]["dropped_tokens"]]
        assert len(stream) - 1 - len(labels) < width
        assert all(set(windows.members(row)) <= set(own) for row in groups.parts[part])


def test_packs_hold_whole_documents_and_share_the_windows_tokens():
    data = pipeline(window=None, pack=13)
    tokens = [id for id in joined(data.loader("train"), "input_ids") if id]
    found = np.split(tokens, np.flatnonzero(np.equal(tokens, END))[:-1] + 1)
    assert sorted(each.tolist() for each in found) == [[*each, END] for each in DOCUMENTS]
    pipeline(window=5, split={"val": 0.2}).loader("train")
    assert len(list(cache_folder().glob("entries/*.entry"))) == 1


def test_a_resume_goes_on_at_the_next_window_and_refuses_another_split():
    first = pipeline(split={"val": 10})
    whole = joined(pipeline(split={"val": 10}).loader("train"), "tokens")
    next(iter(first.loader("train")))
    state = json.loads(json.dumps(first.state_dict()))
    (again := pipeline(split={"val": 10}, tokenizer=None, window=None)).resume(state)
    assert joined(again.loader("train"), "tokens") == whole[32:]
    with pytest.raises(StateError, match="split: saved with"):
        pipeline(split={"val": 10, "seed": 3}).resume(state)


def write_arrow_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 7)


WRITERS = {
    "a.parquet": lambda table, path: parquet.write_table(table, path, row_group_size=25),
    "a.arrow": lambda table, path: feather.write_feather(table, path, chunksize=7),
    "a.arrows": write_arrow_stream,
    "a.csv": csv.write_csv,
    "a.json": lambda table, path: Path(path).write_text(json.dumps(table.to_pylist(), indent=1)),
    "a.jsonl": lambda table, path: jsonl(path, **table.to_pydict()),
    "a.jsonl.gz": lambda table, path: Path(path).write_bytes(
        gzip.compress(Path(jsonl("plain", **table.to_pydict())).read_bytes())
    ),
}


@pytest.mark.parametrize("path", WRITERS)
def test_every_table_format_gives_the_same_documents_and_columns(path):
    sites = [f"s{n % 6}" for n in range(len(TEXTS))]
    WRITERS[path](pa.table({"site": sites, "text": TEXTS, "label": range(len(TEXTS))}), path)
    assert documents(path) == [[*each, END] for each in DOCUMENTS]
    data = pipeline(path, {"name": "group", "by": "Site", "val": 0.15})
    assert len(set(data.indices("val") % 6)) == 1 and len(data.indices("val")) >= 10
    assert data.factory().data.reader.readable(60)["file_row"] == ("62" if "csv" in path else "61")


@pytest.mark.parametrize(
    ("encoding", "end"),
    [("utf-8", "\r\n"), ("utf-8-sig", "\r"), ("utf-16", "\r\n"), ("cp1252", "\n \n")],
)
def test_lines_read_alike_wherever_the_runs_end(encoding, end, monkeypatch):
    monkeypatch.setattr(runs, "RUN_BYTES", 7)
    Path("b.txt").write_bytes(end.join(["title", *TEXTS[:9], "the end"]).encode(encoding))
    skips = dict.fromkeys(("skip_rows", "skip_footer"), 1)
    assert documents("b.txt", **skips) == [[*each, END] for each in DOCUMENTS[:9]]
    last = pipeline("b.txt", **skips).factory().data.reader.readable(8)
    assert last == {"file": "b.txt", "file_row": str(1 + 9 * (1 + (end == "\n \n")))}


def test_many_files_are_parts_groups_or_documents():
    Path("books").mkdir()
    for number, name in enumerate(("train-0", "train-1", "train-2", "val")):
        Path(f"books/{name}.txt").write_text("\n".join(TEXTS[number * 5 :][:5]), "utf-8")
    Path("books/train-3.txt").touch()
    assert pipeline("books", {"name": "holdout"}).indices("val").tolist() == [15, 16, 17, 18, 19]
    held_out = pipeline("books/train*.txt", {"name": "group", "by": "file", "val": 0.3})
    assert len(set(held_out.indices("val") // 5)) == 1
    whole = documents("books", document="file")
    assert whole[1] == [*range(25, 50), END] and list(map(len, whole)) == [23, 26, 26, 0, 26]


@pytest.mark.parametrize(
    ("template", "keys", "expected"),
    [
        ("<s> $A", {}, [2, 4, 1]),
        ("<s> $A </s>", {}, [2, 4, 1]),
        (None, {"end_token": "w9"}, [4, 9]),
    ],
)
def test_a_document_has_one_end_token_and_an_empty_one_none(template, keys, expected, caplog):
    save_tokenizer(template=template)
    assert documents(jsonl(text=["w4", " ", None, "w4"]), **keys) == [expected, [], [], expected]
    assert "2 of 4 texts are empty" in caplog.text


def test_the_end_token_is_the_one_that_the_tokenizer_names():
    Path("tokenizer_config.json").write_text('{"eos_token": "w7"}')
    assert documents()[0] == [3, 4, 7]
    Path("tokenizer_config.json").unlink()
    save_tokenizer(["<unk>", "a"])
    with pytest.raises(ConfigError, match=r"names no end token.*\n.*dataset.end_token"):
        documents()


def test_ready_ids_are_joined_or_packed_as_they_are():
    path = jsonl(input_ids=[*DOCUMENTS, None])
    assert joined(pipeline(path, tokenizer=None).loader("train"), "tokens") == [*range(3, 299)]
    data = pipeline(path, tokenizer=None, window=None, pack=10)
    assert sorted(filter(None, joined(data.loader("train"), "input_ids"))) == [*range(3, 303)]
    assert data.info.vocab_size == 303


@pytest.mark.parametrize(
    ("line", "keys", "message"),
    [
        (b'{"text": "a"', {}, "line 41 is not valid JSON"),
        (b'{"text": "\xff\xff\xff"}', {}, "line 41 is not utf-8"),
        (b'{"text": "a"}', {"pack": 8}, "window=8 cuts across documents"),
        (b'{"text": "a"}', {"max_length": 8}, "max_length=8 has no effect"),
        (b'{"text": "a"}', {"label": "text"}, "each next token"),
        (b'{"text": "a"}', {"document": "file"}, "each row is a document"),
        (b'{"text": "a"}', {"end_token": "nope"}, "has no token 'nope'"),
        (b'{"text": "a"}', {"tokenizer": None}, "Name a tokenizer"),
        (b'{"text": "a"}', {"split": {"val": 1}}, "val split's 1 documents have 2 tokens"),
        (
            b'{"text": "a b c"}',
            {"window": None, "pack": 2, "overlong": "refuse"},
            "file row 41, with 4 tokens",
        ),
    ],
)
def test_what_cannot_be_a_corpus_is_refused(line, keys, message):
    Path("a.jsonl").write_bytes(b'{"text": "w4"}\n' * 40 + line)
    threads = set(threading.enumerate())  # those of earlier tests may end at any time
    with pytest.raises(ConfigError, match=message):
        pipeline("a.jsonl", **keys).loader("train")
    assert set(threading.enumerate()) <= threads and not list(cache_folder().glob("*/*.draft"))


def test_labels_and_a_missing_column_are_not_passed_over():
    jsonl(input_ids=DOCUMENTS, labels=DOCUMENTS)
    with pytest.raises(ConfigError, match="Use dataset=chat"):
        documents("a.jsonl", tokenizer=None)
    assert documents("a.jsonl", tokenizer=None, label="none") == DOCUMENTS
    jsonl(text=TEXTS), jsonl("b.jsonl", body=TEXTS)
    with pytest.raises(ConfigError, match=r"b\.jsonl lacks the column text"):
        documents("*.jsonl")


def test_an_unusable_cache_is_not_answered_with_a_key_that_cannot_help(monkeypatch):
    monkeypatch.setenv("DATAMOD_CACHE", "a.txt")
    with pytest.raises(ConfigError, match=r"set DATAMOD_CACHE to another folder\.$"):
        documents()
    with pytest.raises(ConfigError, match=r"Or use dataset\.cache=false"):
        documents(window=None, cache=True)


def test_filling_an_entry_holds_few_chunks_and_keeps_their_order(monkeypatch):
    monkeypatch.setattr("datamod.datasets.cache.filling.usable_cpus", lambda: 2)

    def build(draft):
        chunks = ((np.full(10_000, n), 1) for n in range(400))
        tracemalloc.start()
        fill_in_order(draft, lambda chunk: {"a": chunk + 1}, chunks, "Filling", 400)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return {"peak": peak}

    entry = cached("test", "test", [], {}, build)
    assert np.array_equal(entry.arrays["a"], np.arange(1, 401).repeat(10_000))
    assert entry.meta["peak"] < entry.arrays["a"].nbytes / 4


def shards(**lengths):
    Path("shards").mkdir()
    tokens = np.split(np.arange(1, 9999, dtype=np.uint16), np.cumsum(list(lengths.values())))
    for name, own in zip(lengths, tokens):
        own.tofile(f"shards/{name}.bin")
    return {"tokenizer": None, "dtype": "uint16", "window": 4}


@pytest.mark.parametrize("path", ["shards", "shards/*.bin"])
def test_each_token_file_is_cut_by_itself(path):
    keys = shards(web_train_2=10, web_train_3=2, web_train_10=5, web_val_0=6)
    data = pipeline(path, {"name": "holdout"}, **keys)
    assert joined(data.loader("train"), "tokens") == [*range(1, 9), *range(13, 17)]
    assert joined(pickle.loads(pickle.dumps(data)).loader("val"), "label") == [19, 20, 21, 22]
    reader = data.factory().data.reader
    assert reader.column("split.by", "start").tolist() == [0, 4, 12, 17]
    assert reader.readable(2) == {"file": "web_train_10.bin", "start": "0"}
    assert reader.notes == ["The last 3 tokens of the 4 files fill no window and are left out."]
    assert data.info.vocab_size == 24
    np.arange(7, dtype=np.uint16).tofile("shards/web_val_0.bin")
    with pytest.raises(ConfigError, match="has changed since"):
        list(data.loader("val"))


def test_token_files_are_not_kept_open():
    process = pytest.importorskip("psutil").Process()
    keys = shards(**{f"s{n}": 9 for n in range(30)})
    data = pipeline("shards", {"name": "group", "by": "file", "val": 0.1}, **keys)
    assert len(joined(data.loader("train"), "tokens")) == 27 * 8
    own = Path("shards").resolve()  # earlier tests' files may await the collector
    assert own.is_dir() and own not in [Path(file.path).parent for file in process.open_files()]


def test_a_held_out_token_file_without_a_window_is_refused():
    with pytest.raises(ConfigError, match=r"val\.bin has 3 tokens"):
        pipeline("shards", **shards(train=20, val=3)).loader("train")
