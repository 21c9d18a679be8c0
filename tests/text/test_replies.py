"""Thoughts and calls in each family's notation."""

# One case a line reads best.
# ruff: noqa: E501

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.replies import FRAGMENTS, FUNCTIONS, check, expectation, read
from tokentide.text.replies.formats import (
    CALL_FORMATS,
    THOUGHT_FORMATS,
    call_formats,
    thought_format,
)
from tokentide.text.replies.reader import CallPiece, Expected, ReplyReader

ONE = [{"n": 1}]
TWO = [{"n": 1}, {}]
HERMES = '<tool_call>{"name": "ring", "arguments": {"n": 1}}</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def xml(**values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=ring>\n{tags}</function>\n</tool_call>"


def expect(family, thought="", **more):
    formats = call_formats(family)
    return Expected(thought=thought_format(thought), formats=formats, functions=FUNCTIONS, **more)


def parsed(expected, text):
    reply = read(expected, text)
    assert read(expected, *text) == reply
    return reply.reasoning, reply.text, [json.loads(arguments) for _, arguments in reply.calls]


@pytest.mark.parametrize(
    ("family", "text", "calls"),
    [
        ("Hermes", '<tool_call>[{"name": "ring", "arguments": {"n": "1"}}]</tool_call>', ONE),
        ("Hermes", '<tool_call>{"arguments": "{\\"n\\": 1}", "name": "ring"}', ONE),
        ("Llama", '<|python_tag|>{"name": "ring", "parameters": {"n": 1}}; {"name": "ring"}', TWO),
        ("Granite", '<|tool_call|>[{"name": "ring", "arguments": {"n": 1}}, {"name": "ring"}]', TWO),
        ("Mistral", '[TOOL_CALLS] [{"name": "ring", "arguments": {"n": 1}, "id": "a"}]', ONE),
        ("Mistral", '[TOOL_CALLS]ring[CALL_ID]a1[ARGS]{"n": 1}[TOOL_CALLS]ring[ARGS]{}', TWO),
        ("Python", "[ring(n=1), ring()]", TWO),
        ("Python", "[ring(s='it's \\x41', o=[None, {'a': True}])]", [{"s": "it's A", "o": [None, {"a": True}]}]),
        ("Gemma", "<start_function_call>call:ring{s:<escape>a,}<escape>}<end_function_call>", [{"s": "a,}"}]),
        ("GLM", "<tool_call>ring<arg_key>n</arg_key><arg_value>1</arg_value></tool_call><tool_call>ring</tool_call>", TWO),
        ("Qwen XML", xml(n=1) + "\n" + xml(), TWO),
        ("Qwen XML", xml(s=1, kind=2, maybe="None"), [{"s": "1", "kind": 2, "maybe": None}]),
        ("Qwen XML", xml(s="  a\n", n="many", maybe="true"), [{"s": "  a\n", "n": "many", "maybe": "true"}]),
        ("Qwen XML", xml(kind="", s="", n=1, limit=""), [{"s": "", "n": 1, "limit": None}]),
        ("Hermes", '<tool_call>[{"name": "ring", "arguments": ""}, {"name": "ring", "arguments": null}]', [{}, {}]),
        ("Qwen XML", xml(same=150), [{"same": "150"}]),
        ("Qwen XML", HERMES, ONE),
        ("Qwen XML", xml(any='{"a": 1}'), [{"any": {"a": 1}}]),
        ("Qwen XML", xml(s="<a>\n</parameter>\n</a></parameter>", n=1), [{"s": "<a>\n</parameter>\n</a></parameter>", "n": 1}]),
        ("Qwen XML", (xml(n=1) + "\n" + xml()).replace("<tool_call>\n", ""), TWO),
        ("Llama", '{"name": "ring", "parameters": {"any": "None"}}', [{"any": "None"}]),
        ("Llama", r'{"name": "ring", "parameters": {"s": "\ud83d\ud83e\udda9\udda9"}}', [{"s": "\ufffd🦩\ufffd"}]),
    ],
)  # fmt: skip
def test_calls(family, text, calls):
    assert parsed(expect(family), text) == ("", "", calls)


@pytest.mark.parametrize(
    "dropped", [["</parameter>\n"], ["</function>\n"], ["</parameter>\n", "</function>\n"]]
)
@pytest.mark.parametrize("values", [{"s": "a\n<b>\n", "n": 1}, {"n": 1, "s": "la " * 200}])
def test_a_call_is_read_although_its_end_tags_were_dropped(dropped, values):
    text = xml(**values)
    for tag in dropped:
        text = text.replace(tag, "")
    assert parsed(expect("Qwen XML"), f"{text}\n{text}\n") == ("", "", [values, values])


@pytest.mark.parametrize(
    "line", ["<parameter=s>", "<parameter=n>", "<parameter=other>", "</tool_call>\n<tool_call>"]
)
def test_a_value_may_quote_the_tags_that_would_end_an_unclosed_one(line):
    values = {"n": 1, "s": f"Write:\n{line}\nand so on"}
    assert parsed(expect("Qwen XML"), xml(**values)) == ("", "", [values])


def test_a_reply_that_was_cut_inside_a_call_is_not_mended():
    whole = xml(s="abc", n=1)
    for size in range(whole.index("</function>") + len("</function>")):
        assert parsed(expect("Qwen XML"), whole[:size]) == ("", whole[:size], [])


@pytest.mark.parametrize("braces", ["}", "}\n", "}}}", "}} }\n}\n"])
def test_a_call_is_read_although_its_last_braces_were_miscounted(braces):
    assert parsed(expect("Hermes"), HERMES.replace("}}", braces) * 2) == ("", "", ONE * 2)


@pytest.mark.parametrize(
    ("family", "thought", "text", "expected"),
    [
        ("Hermes", "", f"<think>Perhaps {HERMES}? No.</think>No need.", (f"Perhaps {HERMES}? No.", "No need.", [])),
        ("Hermes", "", f"\n<think>\nHm.\n</think>\n\nSo:\n{HERMES}\n", ("Hm.", "So:", ONE)),
        ("Hermes", "", "<think>Cut sho", ("Cut sho", "", [])),
        ("Hermes", "", "Write <think>a</think>.", ("", "Write <think>a</think>.", [])),
        ("Mistral", "Mistral", "[THINK]Hm.[/THINK]Yes [1].", ("Hm.", "Yes [1].", [])),
        ("Gemma", "Gemma 4", "<|channel>thought\nHm.\n<channel|>Yes.", ("Hm.", "Yes.", [])),
        ("gpt-oss", "gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>Go to=x.", ("Hm.", "Go to=x.", [])),
        ("gpt-oss", "gpt-oss", f'{ANALYSIS}<|channel|>commentary to=functions.ring <|constrain|>json<|message|>{{"n": 1}}', ("Hm.", "", ONE)),
        ("gpt-oss", "gpt-oss", f'{ANALYSIS} to=functions.ring<|channel|>commentary json<|message|>{{"n": 1}}', ("Hm.", "", ONE)),
        ("gpt-oss", "gpt-oss", ' to=functions.ring<|channel|>commentary<|message|>{"n": 1}<|call|>', ("", "", ONE)),
        ("Muse", "Muse", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.", ("Hm.", "Yes.", [])),
        ("Python", "", "[ring(n=1e999)]", ("", "[ring(n=1e999)]", [])),
        ("Python", "", "[ring the bell](http://a)", ("", "[ring the bell](http://a)", [])),
    ],
)  # fmt: skip
def test_thoughts(family, thought, text, expected):
    assert parsed(expect(family, thought), text) == expected


def test_a_thought_that_the_prompt_opened():
    assert parsed(expect("Hermes", in_thought=True), "Hm.\n</think>\n\nYes.") == ("Hm.", "Yes.", [])


def test_a_thought_left_in_the_text_still_holds_no_call():
    text = f"<think>\n{HERMES}\n</think>\n\nNo."
    assert parsed(expect("Hermes", thought_as_text=True), text) == ("", text, [])


@pytest.mark.parametrize("text", [xml(s="la " * 200), HERMES.replace("1", f"[{'1, ' * 200}1]")])
def test_long_arguments_stream_unless_they_must_be_checked(text):
    def sent(**more):
        pieces = ReplyReader(expect("Qwen XML", **more)).feed(text[:500], last=False)
        return "".join(piece.text for piece in pieces if isinstance(piece, CallPiece))

    assert len(sent()) > 400
    assert sent(held={"ring"}) == ""
    assert read(expect("Qwen XML"), text[:500]).is_broken


def test_the_manual_lists_every_format():
    manual = (Path(__file__).parents[2] / "docs/conversations.md").read_text(encoding="utf-8")
    listed = {line.split("|")[1].strip(" `") for line in manual.splitlines() if line[:2] == "| "}
    assert {form.name for form in (*CALL_FORMATS, *THOUGHT_FORMATS)} <= listed


NUMBERS = st.integers(0, 99)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.tuples(*[NUMBERS] * 4))
def test_cuts_change_nothing_and_what_is_no_call_stays_text(text, numbers):
    check(expectation(*numbers[:3]), text, 1 + numbers[3] % 5)


@pytest.mark.parametrize(
    ("start", "unit"),
    [("", " "), ("", "<tool_call>"), ("", "<tool_call>{"), ("<think>", "</thin "), (HERMES, "\n"),
     (HERMES[:-14], "["), (HERMES[:-14], "1"), ("<tool_call><function=ring><parameter=n>", "[1,"),
     ("<tool_call><function=ring><parameter=s>", "\n</tool_call> ")],
)  # fmt: skip
def test_work_is_linear_in_the_reply(start, unit):
    """Counts the characters that the reader holds at each step, which it might read again."""

    def work(repeats):
        reader, held = ReplyReader(expect("Qwen XML")), 0
        for chunk in [start, *[unit] * repeats]:
            reader.feed(chunk, last=False)
            held += len(reader._scanner._text)
        return held

    assert work(4000) < 4.5 * work(1000)
