"""Finding the answers under templates that are built as real ones are."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamod.datasets.fields.chat.errors import BadRow
from datamod.datasets.fields.chat.messages import conversation_of
from datamod.datasets.fields.chat.templates import Sources
from datamod.datasets.fields.chat.writing import Writer
from datamod.errors import ConfigError
from tests import tiny_lm
from tests.datasets.chat.support import answer, data_of, marked, user

TWO_TURNS = [user("cat"), answer(" red "), user("red"), answer("blue")]
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"b": 1, "a": "2024-01-02"}'}}
WITH_TOOL = [
    user("q"),
    answer(None, tool_calls=[CALL]),
    {"role": "tool", "content": "7"},
    answer("a"),
]
CALLS = (
    "{% for c in (m.tool_calls or []) | map(attribute='function') %}{{ c.name }}{{ ARGUMENTS }}"
    "{% endfor %}"
)


def template(answered, asked="A:", asking="U:{{ m.content }}<|end|>", after=""):
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}" + answered + "{% else %}" + asking
        + "{% endif %}{% endfor %}{% if add_generation_prompt %}" + asked + "{% endif %}" + after
    )  # fmt: skip


def read(messages, source, **keys):
    return marked(data_of([{"messages": messages}], source, **keys))


CASES = {
    "trims": (
        template("A:{{ m.content | trim }}<|end|>;"),
        "U:cat<|end|>A:«red<|end|>»;U:red<|end|>A:«blue<|end|>»;",
    ),
    "ends the last turn with another token": (
        template("A:{{ m.content }}{{ '<pad>' if loop.last else '<|end|>' }}"),
        "U:cat<|end|>A:« red <|end|>»U:red<|end|>A:«blue<pad>»",
    ),
    "ends a turn with two tokens": (
        template("A:{{ m.content }}<pad><|end|>", asking="<|start|>{{ m.content }}"),
        "<|start|>catA:« red <pad><|end|>»<|start|>redA:«blue<pad><|end|>»",
    ),
    "adds an end token to the whole": (
        template("A:{{ m.content }}<|end|>", after="<pad>"),
        "U:cat<|end|>A:« red <|end|>»U:red<|end|>A:«blue<|end|>»<pad>",
    ),
    "always asks for an answer": (
        template("<|start|>{{ m.content }}<|end|>", "", "<|start|>U{{ m.content }}", "<|start|>"),
        "<|start|>Ucat<|start|>« red <|end|>»<|start|>Ured<|start|>«blue<|end|>»<|start|>",
    ),
    "opens only the last answer with a thought": (
        template("A:{{ '(hm)' if loop.last }}{{ m.content }}<|end|>"),
        "U:cat<|end|>A:« red <|end|>»U:red<|end|>A:«(hm)blue<|end|>»",
    ),
    "gives that thought in its prompt": (
        template("A:{{ '(hm)' if loop.last }}{{ m.content }}<|end|>", "A:(hm)"),
        "U:cat<|end|>A:« red <|end|>»U:red<|end|>A:(hm)«blue<|end|>»",
    ),
    "has no heading for answers": (
        template("{{ m.content }}<|end|>", "", "[{{ m.content }}]"),
        "[cat]« red <|end|>»[red]«blue<|end|>»",
    ),
    "declares its answers in pieces": (
        template(
            "{% generation %}A:{{ m.content }}{% endgeneration %}"
            "{% generation %}<|end|>{% endgeneration %}"
        ),
        "U:cat<|end|>«A: red <|end|>»U:red<|end|>«A:blue<|end|>»",
    ),
    "declares them without their end": (
        template("A:{% generation %}{{ m.content }}{% endgeneration %}<|end|>"),
        "U:cat<|end|>A:« red <|end|>»U:red<|end|>A:«blue<|end|>»",
    ),
    "writes the date": (
        "{{ strftime_now('%d %b %Y') }}" + template("A:{{ m.content }}<|end|>"),
        "01 Jan 2025U:cat<|end|>A:« red <|end|>»U:red<|end|>A:«blue<|end|>»",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_answer_and_its_end_are_trained_on_under_a_template_that(case):
    source, expected = CASES[case]
    assert read(TWO_TURNS, source) == expected


def test_reasoning_that_the_template_drops_from_earlier_turns_does_not_mislead():
    source = template("A:{{ m.content if loop.last else m.content.split('|')[-1] }}<|end|>")
    messages = [user("q"), answer("why|one"), user("why"), answer("because|two")]
    with pytest.raises(ConfigError, match=r"leaves out the reasoning.*\n.*template_drops"):
        read(messages, source)
    earlier, last = "U:q<|end|>A:«one<|end|>»U:why<|end|>A:", "«because|two<|end|>»"
    assert read(messages, source, template_drops="reasoning") == earlier + last
    assert read(messages, source, train_on="last") == re.sub("[«»]", "", earlier) + last


@pytest.mark.parametrize("arguments", ["c.arguments | tojson", "'' + c.arguments"])
def test_tool_calls_are_trained_on_as_they_were_written_and_results_are_not(arguments):
    calls = CALLS.replace("ARGUMENTS", arguments)
    source = "{{ tools | tojson }}" + template("A:{{ m.content }}" + calls + "<|end|>")
    tools = [{"z": 1, "day": "2024-01-02"}, {"a": 0.5, "z": 2.5}]
    assert marked(data_of([{"messages": WITH_TOOL, "tools": tools}], source)) == (
        '[{"z": 1, "day": "2024-01-02"}, {"a": 0.5, "z": 2.5}]'
        'U:q<|end|>A:«f{"b": 1, "a": "2024-01-02"}<|end|>»U:7<|end|>A:«a<|end|>»'
    )


def test_a_template_may_write_a_call_only_for_an_answer_with_no_content():
    calls = CALLS.replace("ARGUMENTS", "c.arguments.b")
    source = template(
        "A:{% if m.content is none %}" + calls + "{% else %}{{ m.content }}{% endif %}<|end|>"
    )
    assert read(WITH_TOOL, source) == "U:q<|end|>A:«f1<|end|>»U:7<|end|>A:«a<|end|>»"


@pytest.mark.parametrize("train_on", ["answers", "all"])
@pytest.mark.parametrize(
    ("source", "what"),
    [
        (tiny_lm.TEMPLATE, "tool calls"),
        (
            template(
                "{{ m.content }}{{ m.tool_calls }}<|end|>",
                asking="{{ m.content if m.role == 'user' }}",
            ),
            "tools' results",
        ),
    ],
)
def test_a_template_that_leaves_out_calls_or_results_is_refused(source, what, train_on):
    with pytest.raises(ConfigError, match=f"row 1: The chat template leaves out the {what}"):
        read(WITH_TOOL, source, train_on=train_on)


def test_the_tokens_and_the_mask_are_those_of_transformers():
    declaring = template("A:{% generation %}{{ m.content }}<|end|>{% endgeneration %}")
    messages = [user("é the"), answer("猫 cat 🙂"), user("cat"), answer("the cat")]
    expected = tiny_lm.tokenizer(declaring).apply_chat_template(
        messages, return_assistant_tokens_mask=True
    )
    sample = data_of([{"messages": messages}], template("A:{{ m.content }}<|end|>")).dataset[0]
    assert sample["input_ids"].tolist() == expected["input_ids"]
    assert (sample["labels"] != -100).tolist() == expected["assistant_masks"]


@pytest.fixture(scope="module")
def bare_writer():
    source = template("A:{{ m.content }}<|end|>.", asking="U:{{ m.content }}.")
    return Writer(tiny_lm.tokenizer(), Sources(source), {}, "answers")


TEXTS = st.lists(st.sampled_from(["A:", "U:", ".", "x", ".U:x.A:", "<|end|>."]), min_size=1)


@given(st.lists(st.tuples(TEXTS.map("".join), TEXTS.map("".join)), min_size=1, max_size=3))
def test_texts_that_imitate_the_template_are_found_exactly_or_refused(bare_writer, turns):
    messages = [each for asked, said in turns for each in (user(asked), answer(said))]
    try:
        text, spans = bare_writer.write(conversation_of(messages))
    except BadRow:
        assert any(".A:" in "".join(turn) + "." or "U:" in "".join(turn) for turn in turns)
        return
    start, expected = 0, []
    for asked, said in turns:
        start += len(f"U:{asked}.A:")
        expected.append((start, start + len(f"{said}<|end|>")))
        start = expected[-1][1] + 1
    assert (spans, len(text)) == (expected, start)


@pytest.mark.parametrize(
    ("messages", "source", "words"),
    [
        (TWO_TURNS, template("A:{{ m.content | upper }}<|end|>"), "once, in order and unchanged"),
        (
            TWO_TURNS,
            template("{{ '!' if 'red' in m.content }}A:{{ m.content }}<|end|>"),
            "row 1: .* depends on what they say",
        ),
        (
            [user("a"), answer("b U:c<|end|>A: d"), user("c"), answer("e")],
            template("A:{{ m.content }}<|end|>"),
            "row 1: .* an answer repeats",
        ),
        (
            WITH_TOOL,
            template(
                "A:{{ m.content }}{{ m.tool_calls }}{{ loop.nextitem.content if m.tool_calls }}"
                "<|end|>",
                asking="{{ m.content if m.role == 'user' }}",
            ),
            "row 1: .* a tool's result as part of an answer",
        ),
    ],
)
def test_answers_that_are_not_certain_are_refused_unless_all_is_trained(messages, source, words):
    with pytest.raises(ConfigError, match=f"{words}.*\n.*generation.*train_on=all"):
        read(messages, source)
    assert read(messages, source, train_on="all").count("«") == 1


def test_a_template_with_no_end_token_gets_the_tokenizers():
    data = data_of(
        [{"messages": TWO_TURNS}], template("A:{{ m.content }};", asking="U:{{ m.content }};")
    )
    assert marked(data) == "U:cat;A:« red ;»U:red;A:«blue;<|end|>»"
    assert data.reader.corrected


def test_a_templates_own_refusal_names_the_row():
    source = "{{ raise_exception('No system') if messages[0].role == 'system' }}" + tiny_lm.TEMPLATE
    rows = [{"messages": TWO_TURNS}, {"messages": TWO_TURNS, "system": "be good"}]
    with pytest.raises(ConfigError, match=r"chats\.jsonl, row 2: .*refuses.*No system"):
        data_of(rows, source)
