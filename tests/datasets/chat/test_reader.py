import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamod.datasets.fields.chat.tokenizer import ChatTokenizer
from datamod.errors import ConfigError
from tests import samples, tiny_lm
from tests.datasets.chat.support import answer, data_of, marked, user
from tests.runs import build

TURN = [user("what\n\nis é"), answer("a cat")]
ASKED = "<s><|start|>user\nwhat\n\nis é<|end|>\n<|start|>assistant\n"
WRITTEN = ASKED + "«a cat<|end|>»\n"
MORE = "<|start|>user\nand<|end|>\n<|start|>assistant\n«a dog<|end|>»\n"
FORMS = {
    "messages": {"messages": TURN, "prompt": "unused"},
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "what\n\nis é"},
            {"from": "gpt", "value": "a cat"},
        ]
    },
    "texts": {"prompt": "what\n\nis é", "completion": "a cat"},
    "lists": {"prompt": TURN[:1], "completion": TURN[1:]},
    "Alpaca": {"instruction": "what", "input": "is é", "output": "a cat"},
    "no input": {"Instruction": "what\n\nis é", "Input": "", "Output": "a cat"},
    "parts": {
        "messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in TURN]
    },
}


def save(records, kind):
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), "chats.parquet")
    elif kind == "json":
        Path("chats.json").write_text(json.dumps(records, indent=1))
    else:
        spell = json.dumps if kind == "csv" else repr  # as pandas writes a list
        rows = [[v if isinstance(v, str) else spell(v) for v in r.values()] for r in records]
        samples.write_csv("chats.csv", list(records[0]), rows)
    return f"chats.{kind.split()[0]}"


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_sample_from_each_format(form):
    records, tokenizer = [FORMS[form]] * 2, tiny_lm.save_tokenizer()
    assert marked(data_of(records, tokenizer=tokenizer)) == WRITTEN
    for kind in ("parquet", "json", "csv", "csv of pandas"):
        assert marked(data_of(save(records, kind), tokenizer=tokenizer, cache=False), 1) == WRITTEN


def test_columns_can_be_named_and_others_can_split_the_rows():
    records = [{"q": "what\n\nis é", "a": "a cat", "topic": n % 4} for n in range(20)]
    with pytest.raises(ConfigError, match=r"dataset\.prompt and dataset\.completion.*q, a, topic"):
        data_of(records)
    assert marked(data_of(records, prompt="q", completion="a")) == WRITTEN
    with pytest.raises(ConfigError, match="instruction and question could each be the prompt"):
        data_of(samples.write_jsonl("two.jsonl", [FORMS["Alpaca"] | {"question": "why"}]))
    module = build(
        "dataset=chat dataset.path=chats.jsonl dataset.tokenizer=tiny dataset.prompt=q "
        "dataset.completion=a split=group split.by=topic split.val=0.25"
    )
    assert not set(module.indices("val") % 4) & set(module.indices("train") % 4)


def test_which_answers_are_trained_on():
    later = [user("and"), answer("a dog")]
    rows = [
        {"messages": TURN + later},
        {"messages": [TURN[0], answer("a cat", weight=0), *later]},
    ]
    only_last = ASKED + "a cat<|end|>\n" + MORE
    data = data_of(rows)
    assert (marked(data), marked(data, 1)) == (WRITTEN + MORE, only_last)
    assert marked(data_of(rows, train_on="last")) == only_last
    assert marked(data_of([{"prompt": [*TURN, later[0]], "completion": later[1:]}])) == only_last
    earlier = [[message["content"] for message in TURN]]
    assert marked(data_of([{"prompt": "and", "output": "a dog", "history": earlier}])) == only_last
    everything = only_last.replace("«", "").replace("»", "").replace("<s>", "<s>«") + "»"
    assert marked(data_of(rows, train_on="all")) == everything


def test_no_special_token_is_doubled():
    rows = [{"prompt": "<s>what\n\nis é", "completion": "a cat<|end|>\n"}, FORMS["texts"]]
    data = data_of(rows)
    assert marked(data) == WRITTEN and data.notes[0].startswith("1 rows have their own")
    for plain in (data_of(rows, None), data_of(rows, template="none")):
        assert marked(plain) == marked(plain, 1) == "<s>what\n\nis é«a cat<|end|>»"
    with pytest.raises(ConfigError, match=r"row 1: Without a chat template"):
        data_of([{"messages": TURN * 2}], None)


def test_a_template_can_come_from_a_file_with_variables():
    Path("mine.jinja").write_text("{{ greeting }}" + tiny_lm.TEMPLATE)
    data = data_of([FORMS["texts"]], template="mine.jinja", template_args={"greeting": "hi"})
    assert marked(data) == "hi" + WRITTEN


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "is empty"),
        ("hello", "holds 'hello', not a list"),
        ([user("a"), "b"], "Message 2 is 'b', which has no role"),
        ([{"role": "narrator", "content": "a"}], "Message 1 has the role 'narrator'"),
        ([user("a"), {"role": "assistant"}], "Message 2 has no content"),
        ([user([{"type": "image"}]), answer("b")], "content of message 1 .* not text"),
        ([user("a"), answer("", tool_calls=[5])], "Message 2 has the tool call 5"),
    ],
)
def test_a_malformed_conversation_is_named_by_its_line_or_skipped(messages, words):
    good, bad = json.dumps({"messages": TURN}), json.dumps({"messages": messages})
    Path("chats.jsonl").write_text(f"{good}\n\n{bad}\n{good}\n")
    with pytest.raises(ConfigError, match=rf"chats\.jsonl, row 3: .*{words}"):
        data_of("chats.jsonl")
    data = data_of("chats.jsonl", loader={"on_error": "skip"})
    assert data.rows["train"].tolist() == [0, 2] and marked(data, 2) == WRITTEN
    assert re.search(words, data.notes[0]) and "1 of 3 rows are malformed" in data.notes[1]


def test_rows_with_no_target_are_counted_and_in_no_split():
    # 8 tokens come before an answer to a question of one, and the end and a line break after it.
    pairs = [("a", "cat"), ("a" + " the" * 9, "cat"), ("a", "cat" + " the" * 9), ("a", "")]
    rows = [{"messages": [user(asked), answer(said)]} for asked, said in pairs]
    data = data_of([*rows, {"messages": [user("a")]}], max_length=14)
    assert data.rows["train"].tolist() == [0, 2]
    assert marked(data, 2).endswith("«cat the the the»") and len(data.dataset[2]["labels"]) == 14
    assert (
        "2 of 5 rows have no answer to train on and are dropped, such as chats.jsonl, row 4"
        in (data.notes[1])
    )
    assert "cuts 2 of 5 rows, and 60.0% of the tokens to train on" in data.notes[0]  # 2 + 7 of 15
    assert data.notes[2].startswith("1 of 5 rows are cut before their first answer")
    with pytest.raises(ConfigError, match=r"No row .* has a token to train on.*max_length=5"):
        data_of(rows, max_length=5)


@pytest.mark.parametrize("kind", ["json", "parquet", "csv"])
def test_ready_ids_need_no_tokenizer(kind):
    ids = {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1]}
    for marks in ({"labels": [-100, -100, 6, -100]}, {"completion_mask": [0, 0, 1, 0]}):
        sample = data_of(save([ids | marks] * 2, kind), tokenizer=None, cache=False).dataset[1]
        assert sample["input_ids"].tolist() == [5, 6, 7]
        assert sample["labels"].tolist() == [-100, 6, -100]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "row 1: the token 5 has the label 6"),
        ({"input_ids": [5, 6, 7], "labels": [5, 6]}, "row 1: there are 3 input_ids, but 2"),
        ({"input_ids": [5, 6, 7]}, "do not show which tokens"),
        ({"messages": TURN}, "needs a tokenizer"),
    ],
)
def test_ready_ids_that_would_mislead_are_refused(record, words):
    with pytest.raises(ConfigError, match=words):
        data_of([record], tokenizer=None)


@pytest.mark.slow
def test_a_batch_is_what_a_model_takes_and_the_second_run_tokenises_nothing(monkeypatch):
    overrides = f"dataset=chat {samples.chat()} loader.batch_size=4"
    module = build(overrides)
    batch = next(iter(module.val_dataloader()))
    alone = [module.pipeline.factory().data.dataset[row] for row in module.indices("val")[:4]]
    assert len({len(each["labels"]) for each in alone}) > 1
    assert (batch["labels"] != -100).sum() == sum((a["labels"] != -100).sum() for a in alone)
    assert tiny_lm.model()(**batch).loss.isfinite()
    monkeypatch.delattr(ChatTokenizer, "encode")
    assert next(iter(build(overrides).val_dataloader()))["labels"].equal(batch["labels"])


@pytest.mark.slow
def test_a_checkpoint_keeps_how_the_text_was_tokenised():
    overrides = f"dataset=chat {samples.chat()}"
    module = build(f"{overrides} dataset.train_on=last dataset.max_length=30")
    module.setup("fit")
    state = module.state_dict()
    resumed = build("dataset=chat dataset.path=chats.jsonl")
    resumed.load_state_dict(state)
    assert marked(resumed.pipeline.factory().data) == marked(module.pipeline.factory().data)
    tiny_lm.save_tokenizer(template="!" + tiny_lm.TEMPLATE)
    with pytest.raises(ConfigError, match="another vocabulary or chat template"):
        (other := build(overrides)).load_state_dict(state)
        other.setup("fit")
