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
