"""Conversations as one of dataset.fields."""

import pytest

from datamod import DataPipeline
from datamod.errors import ConfigError
from tests import samples, tiny_lm
from tests.datasets.chat.support import answer, user

CALLS = [
    {"name": "f", "arguments": {"b": 1, "day": "2024-01-02"}},
    {"name": "g", "arguments": {"a": 0.5}},
]
TEMPLATE = tiny_lm.TEMPLATE.replace(
    "message.content", "message.content + (message.tool_calls or '') | string"
)
ROWS = [
    {"talk": [user("a " * n), answer("b", tool_calls=[CALLS[n % 2]])], "id": n, "kto_tag": n != 2}
    for n in range(1, 6)
]


def pipeline_of(name, **keys):
    dataset = {"name": name, "path": "chats.jsonl", **keys}
    return DataPipeline(dataset, split={"val": 0}, sampler="sequential", num_workers=0)


@pytest.fixture
def tokenizer():
    samples.write_jsonl("chats.jsonl", ROWS)
    return str(tiny_lm.save_tokenizer(template=TEMPLATE))


@pytest.mark.parametrize("rows", ["chat", "table", "shards"])
def test_a_declared_chat_gives_the_presets_batches_beside_other_fields(tokenizer, rows):
    (expected,) = pipeline_of("chat", tokenizer=tokenizer, messages="talk").loader("train")
    fields = {"talk": {"kind": "chat", "tokenizer": tokenizer}, "id": "number"}
    (batch,) = pipeline_of(rows, fields=fields).loader("train")
    assert list(batch) == ["input_ids", "labels", "id"] and batch["id"].tolist() == [1, 3, 4, 5]
    assert all(batch[name].equal(expected[name]) for name in expected)


def test_an_error_names_the_fields_own_key(tokenizer):
    fields = {"talk": {"kind": "chat", "tokenizer": tokenizer, "template": "none"}}
    with pytest.raises(ConfigError, match=r"Give dataset\.fields\.talk\.template a Jinja file"):
        pipeline_of("chat", fields=fields).loader("train")
