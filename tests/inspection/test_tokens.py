import pytest

from tests import samples, tiny_lm
from tests.inspection.support import inspect_config, remarks


def counted(tokenizer):
    """All tokens, and those of the answers with their ends."""
    chats = list(samples.conversations())
    tokens = sum(len(tokenizer.apply_chat_template(each)["input_ids"]) for each in chats)
    answers = [m["content"] for each in chats for m in each if m["role"] == "assistant"]
    return tokens, sum(len(tokenizer.tokenize(text)) + 1 for text in answers)


@pytest.mark.parametrize("pack", ["null", 128])
@pytest.mark.slow
def test_the_share_that_is_trained_on_is_the_same_packed_or_not(pack):
    report = inspect_config(
        "dataset=chat", *samples.chat().split(), f"dataset.pack={pack}", "split.val=0"
    )
    facts, (tokens, trained) = report.to_dict()["tokens"], counted(tiny_lm.tokenizer())
    assert facts["splits"] == {"train": {"tokens": tokens, "trained": trained / tokens}}
    assert not report.findings and f"{trained / tokens:.1%}" in str(report)
    assert "⟦a good cat<|end|>⟧" in str(report) and "⟦blue<|end|>⟧" in str(report)
    assert "good cat" not in str(report.to_dict())
    if pack == 128:
        assert f"{1 - tokens / (128 * facts['packing']['train']['packs']):.2%}" in str(report)


def test_the_cost_of_truncation_is_shown():
    report = inspect_config("dataset=chat", *samples.chat().split(), "dataset.max_length=18")
    tokenizer = tiny_lm.tokenizer()
    lengths = [len(tokenizer.apply_chat_template(c)["input_ids"]) for c in samples.conversations()]
    lost = sum(max(length - 18, 0) for length in lengths)
    assert f"{lost:,} of {sum(lengths):,}" in str(report) and "truncated" in remarks(report)


def test_a_conversation_stays_text_in_the_terminal_and_on_the_page():
    record = {"prompt": "[red]\x1b[2J", "completion": "<b>x</b>" + "long " * 400}
    path = samples.write_jsonl("chats.jsonl", [record])
    tokenizer = f"dataset.tokenizer={tiny_lm.save_tokenizer()}"
    report = inspect_config("dataset=chat", f"dataset.path={path}", tokenizer, "split.val=0")
    assert "[red]\\x1b[2J" in str(report) and "1,415 more characters" in " ".join(
        str(report).split()
    )
    assert "assistant\n<mark>&lt;b&gt;x&lt;/b&gt;long" in report.to_html()
    assert "long &lt;|end|&gt;</mark>" in report.to_html()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overlong", "words"), [("split", "without their questions"), ("truncate", "to a pack takes")]
)
def test_answers_that_do_not_fit_into_a_pack_are_remarked_on(overlong, words):
    chat = "dataset=chat", *samples.chat().split(), f"dataset.overlong={overlong}"
    assert words in " ".join(str(inspect_config(*chat, "dataset.pack=24")).split())


def test_a_mixture_shows_a_conversation_of_its_chats():
    report = inspect_config(*samples.chats_and_text().split(), "split.val=0")
    assert "Sample 0 of chats" in str(report) and "⟦a good cat<|end|>⟧" in str(report)
