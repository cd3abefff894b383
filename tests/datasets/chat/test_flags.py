"""What a file says about its rows is obeyed or refused."""

import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamod import DataPipeline
from datamod.datasets.column_names import Names
from datamod.datasets.fields.chat.columns import flag_columns, is_verdict, text_columns
from datamod.datasets.fields.chat.errors import BadRow
from datamod.datasets.fields.chat.records import read_conversation, turned_off_by
from datamod.errors import ConfigError
from tests import samples, tiny_lm
from tests.datasets.chat.support import answer, data_of, marked, user

TURN = [user("q"), answer("right")]
PAIR = {"prompt": "q", "completion": "right"}
CALL = '{"name": "f", "arguments": {"n": 1}}'


def conversation(row, drop=(), **named):
    """None if the row is turned off."""
    names = Names(name for name in row if name not in drop)
    columns = text_columns(names, named) | flag_columns(names, ())
    if "label" in columns:
        is_verdict("label", pa.array([row["label"]]))
    record = {part: row[name] for part, name in columns.items()}
    return None if turned_off_by(record) else read_conversation(record, columns, drop)


def trained(row, drop=(), **named):
    if (found := conversation(row, drop, **named)) is None:
        return []
    answers = [each["content"] for each in found.messages if each["role"] == "assistant"]
    return [text for text, is_trained in zip(answers, found.trained) if is_trained]


@pytest.mark.parametrize(
    ("flag", "off", "on"),
    [
        ("weight", 0.0, 1.0),
        ("loss_mask", 0, 1),
        ("Weight", 0, 1),
        ("train", "False", "true"),
        ("loss", False, True),
        ("masked", True, False),
        ("kto_tag", False, True),
    ],
)
def test_a_flag_is_obeyed_on_a_message_in_a_list_and_on_a_row(flag, off, on):
    turns = [user("q"), answer("wrong"), *TURN]
    flagged = [each | {flag: value} for each, value in zip(turns, [off, off, off, on])]
    for row in ({"messages": flagged}, {"messages": turns, flag: [off, off, off, on]}):
        assert trained(row) == ["right"]
        assert trained(row, drop=[flag]) == ["wrong", "right"]
    assert trained({"messages": turns, flag: [off, on]}) == ["right"]
    assert trained(PAIR | {flag: off}) == [] and trained(PAIR | {flag: on}) == ["right"]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (PAIR | {"weight": 0.5}, "weight"),
        (PAIR | {"mask": True}, "mask"),
        (PAIR | {"label": 0}, "label"),
        (PAIR | {"label": "bad"}, "label"),
        (PAIR | {"images": ["a.jpg"]}, "images"),
        (PAIR | {"Video": "a.mp4"}, "video"),
        ({"messages": TURN, "loss_mask": [1, 0, 1]}, "loss_mask"),
        ({"messages": TURN, "history": [["a", "b"]]}, "history"),
        ({"messages": [{"role": "system", "content": "a"}, *TURN], "system": "b"}, "system"),
        ({"messages": [user("q", images=["a.jpg"]), TURN[1]]}, "images"),
        ({"messages": [TURN[0], answer("right", train_detail=[{"train": 0}])]}, "train_detail"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_until_it_is_dropped(row, name):
    with pytest.raises((BadRow, ConfigError), match=f"dataset.drop={name}"):
        trained(row)
    assert trained(row, drop=[name, name.title()]) == ["right"]


def test_a_flag_that_asks_for_a_loss_on_a_question_is_refused():
    with pytest.raises(ConfigError, match="train asks for a loss on a message that is no answer"):
        data_of([{"messages": [user("q", train=True), answer("a")]}])


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [user("a"), answer("b"), user("q")], "chosen": answer("right")},
        {"prompt": "q", "chosen": "right"},
        {"prompt": "q", "chosen": TURN},
        {"prompt": TURN[:1], "chosen": TURN},
        {"prompt": TURN[:1], "chosen": TURN[1:]},
    ],
)
def test_the_chosen_answer_is_trained_on_once_it_is_named(row):
    found = conversation(row | {"rejected": "wrong"}, completion="chosen")
    assert found.messages[-2:] == TURN and found.messages.count(TURN[0]) == 1
    assert trained(row, completion="chosen") == ["right"]


def test_messages_beside_a_pair_are_refused_unless_they_are_the_chosen_ones():
    with pytest.raises(BadRow, match="chosen and rejected"):
        trained({"messages": [*TURN, user("and")], "chosen": "a", "rejected": "b"})
    assert trained({"messages": TURN, "chosen": TURN, "rejected": []}) == ["right"]


def test_a_record_in_a_cell_is_read_whole():
    row = {"conversations": [*TURN, user("and")], "chosen": answer("007"), "rejected": answer("no")}
    tokenizer = tiny_lm.save_tokenizer()
    with pytest.raises(ConfigError, match="row 1: The row has chosen and rejected"):
        data_of([row], tokenizer=tokenizer)
    data = data_of([row], tokenizer=tokenizer, completion="chosen")
    assert re.findall("«(.*)»", marked(data)) == ["007<|end|>"]
    assert data.reader.column_use({}).targets == ["chosen.role", "chosen.content"]
    with pytest.raises(ConfigError, match="row 1: The conversation has image"):
        data_of([PAIR | {"image": {"path": "a.jpg"}}], tokenizer=tokenizer)


def test_an_answer_that_is_json_stays_a_text():
    text = '[{"name": "Ada", "role": "user"}]'
    assert trained({"prompt": "q", "completion": text}) == [text]


def test_typed_parts_give_the_text_and_the_reasoning():
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "value": "right"}]
    found = conversation({"messages": [user("q"), answer(parts)]})
    assert found.messages[1] == answer("right", reasoning_content="hm")
    for part in ({"type": "image", "text": ""}, {"type": "text", "value": "a", "weight": 0}):
        with pytest.raises(BadRow, match="message 2"):
            conversation({"messages": [user("q"), answer([*parts, part])]})


def test_calls_in_messages_of_their_own_are_one_turn():
    call, result = {"role": "tool_call", "content": CALL}, {"role": "tool_response", "content": "7"}
    found = conversation({"messages": [*TURN, call, call, result]})
    assert [each["role"] for each in found.messages] == ["user", "assistant", "tool"]
    assert len(found.messages[1]["tool_calls"]) == 2 and found.trained == [True]


def test_rows_labelled_as_bad_are_counted_and_in_no_split_from_the_cache_too():
    rows = [PAIR | {"label": n != 1, "id": n, "image": None} for n in range(3)]
    rows[1]["image"] = b"\xff"
    pq.write_table(pa.Table.from_pylist(rows), "chats.parquet")
    tokenizer = tiny_lm.save_tokenizer()
    for _ in range(2):
        data = data_of("chats.parquet", tokenizer=tokenizer)
        assert data.rows["train"].tolist() == [0, 2] and data.reader.corrected
        assert data.notes[0].startswith("1 of 3 rows are turned off by their label")
        assert data.reader.column_use({}) == (["prompt", "label"], ["completion"], ["id", "image"])
    with pytest.raises(ConfigError, match="row 2: The conversation has image"):
        data_of("chats.parquet", tokenizer=tokenizer, drop="label")
    data = data_of("chats.parquet", tokenizer=tokenizer, drop=["label", "image"])
    assert len(data.rows["train"]) == 3 and not data.reader.corrected


def test_ready_ids_obey_a_rows_flag_unless_a_sampler_goes_by_it():
    rows = [{"input_ids": [5, 6], "loss_mask": [0, 1], "weight": n} for n in (1, 0)]
    flagged = data_of(rows, tokenizer=None)
    assert flagged.rows["train"].tolist() == [0]
    assert flagged.reader.column_use({}).targets == ["input_ids"]
    both = [{"input_ids": [5, 6], "labels": [5, 6], "loss_mask": [0, 0]}]
    assert data_of(both, tokenizer=None, drop="loss_mask").dataset[0]["labels"][1] == 6
    path = samples.write_jsonl("weighted.jsonl", [row | {"weight": 0.5} for row in rows])
    sampler = {"name": "weighted", "weights": "weight"}
    data = DataPipeline({"name": "chat", "path": path}, sampler=sampler, split={"val": 0})
    assert data.indices("train").tolist() == [0, 1]
