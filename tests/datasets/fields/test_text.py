import pytest

from datamod import DataPipeline
from datamod.errors import ConfigError
from tests.samples import write_jsonl


def data_of(rows, split=None, **keys):
    keys = {"name": "text", "path": write_jsonl("rows.jsonl", rows), **keys}
    return DataPipeline(keys, split=split).factory().data


@pytest.mark.parametrize(
    "pair", ["text text_pair", "sentence1 sentence2", "premise hypothesis", "question sentence"]
)
def test_a_pair_of_texts_is_refused_unless_one_is_named(pair):
    first, second = pair.split()
    rows = [{first: "a b", second: "c", "label": "yn"[n % 2]} for n in range(20)]
    with pytest.raises(ConfigError, match=f"{first} and {second} are a pair"):
        data_of(rows)
    data = data_of(rows, text=second)
    assert data.reader.column_use(data.fitted) == ([second], ["label"], [first])


def test_a_corpus_keeps_the_parts_that_a_column_gives():
    rows = [{"input_ids": [5, 6], "split": part} for part in ("test", "train", "val", "train")]
    parts = data_of(rows, pack=4).rows
    assert [parts[part].tolist() for part in ("train", "val", "test")] == [[1, 3], [2], [0]]


def declared(rows, fields, **keys):
    keys = {"name": "text", "path": write_jsonl("rows.jsonl", rows), "fields": fields, **keys}
    return DataPipeline(keys, split={"val": 0}, sampler="sequential", num_workers=0)


def first_batch(pipeline):
    loader = pipeline.loader("train")
    return {name: values.tolist() for name, values in next(iter(loader)).items()}, loader.explain()


def test_two_texts_each_have_their_own_vocabulary_and_width():
    rows = [{"a": "x y", "b": "z", "label": "p"}, {"a": "y", "b": "w z z", "label": "q"}]
    batch, path = first_batch(declared(rows, {"a": "text", "b": "text", "label": "label"}))
    assert batch == {"a": [[3, 2], [2, 0]], "b": [[2, 0, 0], [3, 2, 2]], "label": [0, 1]}
    assert "gather" in path


@pytest.mark.slow
def test_a_field_named_input_ids_gives_what_the_tokenizer_gives():
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "dog"]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words)})
    tokenizer.save_pretrained("bert")
    texts = ["cat dog cow", "dog"]
    field = {"kind": "text", "column": "body", "tokenizer": "bert"}
    batch, _ = first_batch(declared([{"body": text} for text in texts], {"input_ids": field}))
    assert batch == dict(tokenizer(texts, padding=True)) and "token_type_ids" in batch


def test_declared_ids_obey_their_marks_and_can_be_packed():
    rows = [
        {"ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "loss_mask": [0, 0, 1, 1]},
        {"ids": [8, 9], "attention_mask": [1, 1], "loss_mask": [0, 1]},
    ]
    field = {"kind": "text", "column": "ids"}
    assert first_batch(declared(rows, {"input_ids": field}))[0] == {
        "input_ids": [[5, 6, 7], [8, 9, 0]],
        "labels": [[-100, -100, 7], [-100, 9, -100]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
    }
    (kept,) = declared(rows, {"input_ids": field | {"keep_padding": True}}).loader("train")
    assert kept["labels"].values[0].tolist() == [-100, -100, 7, -100]
    (batch,) = declared(rows, {"ids": "text"}, pack=5).loader("train")
    assert batch["labels"].tolist() == [[-100, -100, 7, -100, 9]]
    with pytest.raises(ConfigError, match="needs one text or chat field alone"):
        declared(rows, {"ids": "text", "loss_mask": "raw"}, pack=5).loader("train")
