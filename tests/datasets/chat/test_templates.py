"""Nothing that a row holds is lost in its template, and every answer has a token to stop at."""

import re

import pytest

from datamod.datasets.fields.chat.errors import BadRow
from datamod.datasets.fields.chat.records import read_conversation
from datamod.datasets.fields.chat.templates import Sources
from datamod.datasets.fields.chat.writing import Writer
from datamod.errors import ConfigError
from tests import tiny_lm
from tests.datasets.chat.support import answer, data_of, marked, user

TURN = [user("q"), answer("a")]
TOOLS = [{"type": "function", "function": {"name": "clock"}}]
CALLING = [user("q"), answer("", tool_calls=[{"name": "clock"}])]
RESULT = {"role": "tool", "content": "7"}
SYSTEM = {"role": "system", "content": "be\n\ngood"}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny_lm.tokenizer()
    tokenizer.add_tokens(["<user>", "<assistant>", "<tool>"], special_tokens=True)
    return tokenizer


def written(tokenizer, source, row, train_on="answers", may_drop=()):
    """The row's text, with what is trained on in « »."""
    conversation = read_conversation(row, {part: part for part in row})
    text, spans = Writer(tokenizer, Sources(source), {}, train_on, may_drop).write(conversation)
    for start, end in reversed(spans):
        text = f"{text[:start]}«{text[start:end]}»{text[end:]}"
    return text


def template(content="m.content", among="messages"):
    return (
        "{% for m in " + among + " %}{{ m.role }}:{{ " + content + " }}<|end|>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )


@pytest.mark.parametrize(
    ("kind", "row", "source"),
    [
        ("tools", {"messages": TURN, "tools": TOOLS}, template()),
        ("documents", {"messages": TURN, "documents": [{"text": "d"}]}, template()),
        ("reasoning", {"messages": [user("q"), answer("a", thinking="q")]}, template()),
        ("reasoning", {"prompt": "q", "completion": "a", "reasoning": "hm"}, template()),
        (
            "reasoning",
            {"messages": [user("q"), answer("<think>\nhm</think>a")]},
            template("m.content.split('</think>')[-1]"),
        ),
        (
            "system",
            {"messages": [SYSTEM, *TURN]},
            template(among="messages if m.role != 'system'"),
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused_unless_that_is_allowed(tokenizer, kind, row, source):
    with pytest.raises(BadRow, match=f"leaves out the {kind}.*\n.*template_drops={kind}"):
        written(tokenizer, source, row)
    assert written(tokenizer, source, row, may_drop=[kind]) == "user:q<|end|>assistant:«a<|end|>»"


def test_a_template_may_change_a_text_or_drop_an_empty_thought(tokenizer):
    source = template("m.content.split('</think>')[-1].replace('\\n\\n', ' ')")
    row = {"messages": [SYSTEM, user("q"), answer("<think>\n\n</think>a")]}
    assert written(tokenizer, source, row) == (
        "system:be good<|end|>user:q<|end|>assistant:«a<|end|>»"
    )


def test_each_row_is_written_as_transformers_writes_it():
    plain = "{{ 'hm' if thinks is false }}{{ documents | tojson if documents }}" + template()
    sources = {"default": plain, "tool_use": "{% for t in tools %}{{ t }}{% endfor %}" + plain}
    extras = [{}, {"tools": TOOLS}, {"documents": [{"title": "t", "text": "d"}]}]
    rows = [{"messages": TURN, **each} for each in extras]
    rows.append({"messages": TURN, "chat_template_kwargs": {"thinks": False}})
    data, oracle = data_of(rows, sources), tiny_lm.tokenizer(sources)
    for row, keys in enumerate([*extras, {"thinks": False}]):
        expected = oracle.apply_chat_template(TURN, tokenize=False, **keys)
        assert marked(data, row) == re.sub(r"a<\|end\|>$", r"«\g<0>»", expected)
    assert data.reader.corrected


def test_a_tokenizer_whose_templates_have_no_default_needs_a_choice():
    with pytest.raises(ConfigError, match=r"no default chat template.\n.*rag"):
        data_of([{"messages": TURN}], {"rag": template(), "tool_use": template()})


def test_where_the_next_speakers_token_ends_a_turn_every_answer_has_one(tokenizer):
    source = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name }}{% endfor %}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    assert written(tokenizer, source, {"messages": [*CALLING, RESULT, answer("a"), *CALLING]}) == (
        "<user>q<assistant>«clock<tool>»7<assistant>«a<user>»q<assistant>«clock<tool>»"
    )
    assert written(tokenizer, source, {"messages": TURN}) == "<user>q<assistant>«a<user>»"
    assert written(tokenizer, source, {"messages": TURN}, "all") == "«<user>q<assistant>a<user>»"


def test_an_answer_whose_loss_is_off_is_left_out_even_when_all_is_trained(tokenizer):
    row = {"messages": [user("q"), answer("no", weight=0), *TURN]}
    assert written(tokenizer, template(), row, "all") == (
        "«user:q<|end|>assistant:»no<|end|>«user:q<|end|>assistant:a<|end|>»"
    )


def test_no_earlier_answer_stands_in_for_a_last_one_that_is_turned_off(tokenizer):
    row = {"messages": [*TURN, user("q"), answer("no", weight=0)]}
    assert "«" not in written(tokenizer, template(), row, "last")
