"""Preference pairs. tests/integrations/test_trl.py compares them with TRL's."""

from itertools import groupby

import pytest
from torch import nn

import datamod
from datamod.errors import ConfigError
from datamod.training.causal_lm import CausalLM
from datamod.training.tasks.building import task_for
from tests import samples, tiny_lm
from tests.datasets.chat.support import answer, data_of, marked, user

pytest.importorskip("transformers")

Q, GOOD, BAD = user("q"), answer("good"), answer("bad")
PAIR = {"prompt": "q", "chosen": "good", "rejected": "bad"}
ASKED = "<s><|start|>user\nq<|end|>\n<|start|>assistant\n"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tiny_lm.save_tokenizer(tmp_path_factory.mktemp("tiny"))


def sides(data, row=0):
    """Both texts, with what is scored in « »."""
    sample, texts = data.dataset[row], ["", ""]
    for at, side in enumerate(("chosen", "rejected")):
        tokens = zip(sample[f"{side}_input_ids"].tolist(), sample[f"{side}_labels"].tolist())
        for is_scored, run in groupby(tokens, lambda token: token[0] == token[1]):
            text = data.reader.decode([token for token, _ in run])
            texts[at] += f"«{text}»" if is_scored else text
    return texts


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (PAIR, {}),
        ({"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]}, {}),
        ({"chosen": [Q, GOOD], "rejected": [Q, BAD]}, {}),
        ({"prompt": "q", "chosen": [Q, GOOD], "rejected": [Q, BAD]}, {}),
        ({"conversations": [Q], "chosen": GOOD, "rejected": BAD}, {"chosen": "chosen"}),
        ({"messages": [Q, GOOD], "chosen": [Q, GOOD], "rejected": [Q, BAD]}, {"chosen": "chosen"}),
        (
            {"task": "q", "a": "good", "b": "bad"},
            {"prompt": "task", "chosen": "a", "rejected": "b"},
        ),
    ],
)
def test_each_form_gives_the_same_pair(row, keys, tokenizer):
    data = data_of([row], tokenizer=tokenizer, **keys)
    assert sides(data) == [f"{ASKED}«good<|end|>\n»", f"{ASKED}«bad<|end|>\n»"]


def test_shared_turns_belong_to_the_prompt(tokenizer):
    start = [Q, answer("a"), user("and")]
    row = {"prompt": "q", "chosen": [*start, GOOD], "rejected": [*start, BAD]}
    texts = sides(data_of([row], tokenizer=tokenizer))
    assert [text.partition("«")[2] for text in texts] == ["good<|end|>\n»", "bad<|end|>\n»"]


def test_whole_texts_are_scored_from_where_their_tokens_part(tokenizer):
    data = data_of([{"chosen": "the cat", "rejected": "the cab<|end|>"}], tokenizer=tokenizer)
    assert sides(data) == ["<s>the« cat<|end|>»", "<s>the« cab<|end|>»"]


def test_a_pair_is_dropped_as_a_whole(tokenizer):
    rows = [PAIR | {"rejected": ""}, PAIR | {"prompt": "q" * 40}, PAIR | {"prompt": None}]
    rows += [PAIR | {"rejected": "x" * 40}]
    data = data_of(rows, tokenizer=tokenizer, max_length=12, loader={"on_error": "skip"})
    assert list(data.rows["train"]) == [3]
    assert sides(data, 3) == [f"{ASKED}«good<|end|>»", f"{ASKED}«xx»"]
    assert data.reader.truncation["cut_rows"] == 2


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        (
            {"task": "q", "chosen": "good", "rejected": "bad"},
            {},
            "row 1: .* not two answers to one",
        ),
        ({"chosen": [Q, GOOD], "rejected": [user("other"), BAD]}, {}, "not two answers to one"),
        ({"system": "s", "chosen": "q a", "rejected": "q b"}, {}, "no place for system"),
        (PAIR | {"chosen": [GOOD, Q, answer("a", weight=0)]}, {}, "compared as a whole"),
        ({"prompt": "q", "chosen": "a"}, {}, "no pairs were found"),
        (PAIR, {"pack": 64}, "dataset.pack is not for preference pairs"),
        (PAIR, {"train_on": "all"}, "dataset.train_on is not for preference pairs"),
        (PAIR, {"chosen": "chosen", "completion": "chosen"}, "both name the text"),
    ],
)
def test_what_is_no_pair_is_refused(row, keys, message, tokenizer):
    with pytest.raises(ConfigError, match=message):
        data_of([row], tokenizer=tokenizer, **keys)


def test_the_chosen_answers_can_be_trained_on_alone(tokenizer):
    data = data_of([PAIR], tokenizer=tokenizer, completion="chosen")
    assert marked(data) == f"{ASKED}«good<|end|>»\n"


def test_shards_give_the_batches_of_a_table(tokenizer):
    rows = [PAIR | {"chosen": "good" * (n % 5 + 1), "rejected": f"bad {n}"} for n in range(9)]
    path = samples.write_jsonl("pairs.jsonl", rows)
    fields = {"pair": {"kind": "chat", "tokenizer": tokenizer}}

    def batches(**dataset):
        pipeline = datamod.DataPipeline(dataset, split={"val": 0}, batch_size=4, shuffle=False)
        return [{k: v.tolist() for k, v in each.items()} for each in pipeline.loader("train")]

    expected = batches(name="chat", path=path, tokenizer=tokenizer)
    assert [len(batch["rejected_labels"]) for batch in expected] == [4, 4, 1]
    assert batches(name="shards", path=path, fields=fields) == expected
    shards = datamod.DataPipeline({"name": "shards", "path": path, "fields": fields})
    assert shards.loader("train").route().undeclared is None  # so num_workers=auto may start some


def test_inspect_shows_the_prompt_once(tokenizer):
    data = data_of([PAIR], tokenizer=tokenizer)
    panels = data.reader.opened["chat"].show(0, data.dataset[0], {})
    shown = {title: piece.content for title, (piece,) in panels.items()}
    assert shown == {"prompt": ASKED, "chosen": "good<|end|>\n", "rejected": "bad<|end|>\n"}


def test_modules_with_a_plain_loss_refuse_pairs(tokenizer):
    info = module_of(tokenizer).info
    with pytest.raises(ConfigError, match="model=causal_lm does not compare answers"):
        CausalLM(nn.Identity(), info, 0.1)
    with pytest.raises(ConfigError, match="Identity does not compare answers"):
        task_for(nn.Identity(), info, 0.1)


def test_inspect_shows_and_counts_both_sides(tokenizer):
    report = module_of(tokenizer).inspect()
    assert "⟦good<|end|>" in report.to_text() and "⟦bad<|end|>" in report.to_text()
    page = report.to_html()
    assert page.count("good&lt;|end|&gt;") == page.count("bad&lt;|end|&gt;") > 1
    assert report.to_dict()["tokens"]["splits"]["train"] == {"tokens": 52, "trained": 3 / 13}


def module_of(tokenizer):
    path = samples.write_jsonl("pairs.jsonl", [PAIR] * 2)
    return datamod.DataModule(
        {"name": "chat", "path": path, "tokenizer": tokenizer}, split={"val": 0}
    )
