"""How each family of models writes a thought and a tool call."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tokentide.text.replies.scanner import END, SPACING, Pattern, Regex

_NAME = Regex(r"(?P<name>[\w.-]{1,128}+)")
_KEY = Regex(r'(?P<key>[^<>"\n]{1,256}+)')
_WORD = Regex(r"[\w.-]{1,128}+")
# The rest of a header of gpt-oss, whose fields come in any order.
_HEADER = Regex(r"(?:[\w .=-]|<\|channel\|>|<\|constrain\|>){0,200}+")


def _optional(literal: str) -> Regex:
    return Regex(f"(?:{Pattern(literal).compiled.pattern})?+")


@dataclass(frozen=True)
class ThoughtFormat:
    name: str
    opening: str
    closing: str
    framing: tuple[Pattern, ...] = ()
    """Where a reply is a series of messages: their headers and ends, which are not text."""
    next_message: str = ""
    answer_opening: str = ""

    @property
    def literals(self) -> list[str]:
        framing = [literal for pattern in self.framing for literal in pattern.literals]
        return [self.opening, self.closing, self.next_message, self.answer_opening, *framing]


@dataclass(frozen=True)
class Tags:
    """Arguments that each stand between tags, as bare text."""

    key: Pattern
    value_end: str
    end: str
    padded: bool = False
    """Whether a value has a line break on either side."""
    sure_end: Pattern | None = None
    """Where models drop end tags: what ends a call even so. No value is likely to hold it."""


@dataclass(frozen=True)
class CallFormat:
    """Calls are written `opening head arguments tail [separator head arguments tail]… closing`."""

    name: str
    opening: tuple[str, ...]
    """Where it begins with no literal, calls can only begin the answer."""
    head: tuple[str, ...]
    arguments: Literal["envelope", "object", "keywords"] | Tags
    """An envelope is a JSON object that holds the name too. The head ends with the bracket."""
    tail: tuple[str, ...] = ()
    separator: tuple[str, ...] = ()
    closing: tuple[str, ...] = ()
    quote: str = ""
    """A further mark that stands on both sides of a string, which then has no escapes."""

    @functools.cached_property
    def first(self) -> Pattern:
        return Pattern(*self.opening, *self.head)

    @functools.cached_property
    def further(self) -> Pattern:
        return Pattern(SPACING, *self.separator, *self.head)

    @property
    def trigger(self) -> str:
        return "" if isinstance(self.opening[0], Regex) else self.opening[0]

    @property
    def literals(self) -> list[str]:
        tags = self.arguments
        inner = [*tags.key.literals, tags.value_end, tags.end] if isinstance(tags, Tags) else []
        # Optional parts count too, since a marker that is kept does no harm.
        parts = (*self.opening, *self.head, *self.tail, *self.closing, self.quote, *inner)
        return [part.replace("\\", "") for part in parts]


THINK = ThoughtFormat("<think>", "<think>", "</think>")
THOUGHT_FORMATS = (
    ThoughtFormat(
        "gpt-oss",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        (
            Pattern("<|channel|>", _HEADER, "<|message|>"),
            *map(Pattern, ("<|start|>assistant", "<|end|>", "<|return|>", "<|constrain|>")),
        ),
        next_message="<|start|>assistant",
        answer_opening="<|channel|>final<|message|>",
    ),
    ThoughtFormat(
        "Muse",
        " to=self<|message|>",
        "<|eom|>",
        (
            Pattern(" to=", _WORD, "<|message|>"),
            *map(Pattern, ("<|start|>assistant", "<|message|>", "<|eom|>")),
        ),
        next_message="<|start|>assistant",
        answer_opening=" to=user<|message|>",
    ),
    ThoughtFormat(
        "Inkling",
        "<|content_thinking|>",
        "<|end_message|>",
        tuple(map(Pattern, ("<|message_model|>", "<|content_text|>", "<|end_message|>"))),
        next_message="<|message_model|>",
        answer_opening="<|content_text|>",
    ),
    ThoughtFormat("Gemma 4", "<|channel>thought", "<channel|>"),
    ThoughtFormat("Mistral", "[THINK]", "[/THINK]"),
    THINK,
)


def _json_list(name: str, opening: tuple[str, ...], *closing: str) -> CallFormat:
    """One envelope, or a list of them."""
    opening = (*opening, _optional("["))
    return CallFormat(name, opening, ("{",), "envelope", (), (",",), ("]", *closing))


def _python(opening: tuple[str, ...], *closing: str) -> CallFormat:
    return CallFormat("Python", opening, (_NAME, "("), "keywords", (), (_optional(","),), closing)


def _invoke(name: str, prefix: str, block: str) -> CallFormat:
    key = Pattern(
        SPACING,
        f'<{prefix}parameter name="',
        _KEY,
        '"',
        Regex(r'(?:string="(?P<is_text>true|false)")?+'),
        ">",
    )
    tags = Tags(key, f"</{prefix}parameter>", f"</{prefix}invoke>")
    head = (f'<{prefix}invoke name="', _NAME, '">')
    return CallFormat(name, (f"<{prefix}{block}>",), head, tags, closing=(f"</{prefix}{block}>",))


def _deepseek(head: tuple[str, ...], *tail: str) -> CallFormat:
    return CallFormat(
        "DeepSeek",
        ("<｜tool▁calls▁begin｜>",),
        ("<｜tool▁call▁begin｜>", *head, "{"),
        "object",
        (*tail, "<｜tool▁call▁end｜>"),
        closing=("<｜tool▁calls▁end｜>",),
    )


def _gemma(opening: str, closing: str, quote: str) -> CallFormat:
    head = ("call:", _NAME, "{")
    return CallFormat("Gemma", (opening,), head, "object", closing=(closing,), quote=quote)


def _gpt_oss(*opening: str) -> CallFormat:
    head = ("functions.", _NAME, _HEADER, "<|message|>", "{")
    return CallFormat("gpt-oss", opening, head, "object", closing=("<|call|>",))


def _inkling(opening: str) -> CallFormat:
    head = (_WORD, "<|content_invoke_tool_json|>", "{")
    return CallFormat("Inkling", (opening,), head, "envelope", closing=("<|end_message|>",))


# Small models close a brace too many.
_SPARE_BRACES = Regex(r"(?:\}\s{0,8}+){1,4}+(?P<next></tool_call>)")
HERMES = replace(_json_list("Hermes", ("<tool_call>",), "</tool_call>"), tail=(_SPARE_BRACES,))
LLAMA = CallFormat(
    "Llama", (_optional("<|python_tag|>"),), ("{",), "envelope", separator=(_optional(";"),)
)
GUIDED = _json_list("guided", ())
"""What the guide of a forced call lets the model write."""
BESIDE_A_SCHEMA = CallFormat(
    "guided",
    (SPACING,),
    ("{", '"name"', ":", Regex(f'"{_NAME}"'), ",", '"arguments"', ":", "{"),
    "object",
    closing=("}",),
)
"""Only the guide's own form, since the answer is JSON too, and may have a `name`."""

_QWEN_NEXT = Regex(f"(?:{Pattern('<tool_call>', '<function=').compiled.pattern}|{END})")
_QWEN_XML = CallFormat(
    "Qwen XML",
    ("<tool_call>",),
    ("<function=", _NAME, ">"),
    Tags(
        Pattern(SPACING, "<parameter=", _KEY, ">"),
        "</parameter>",
        "</function>",
        padded=True,
        sure_end=Pattern(SPACING, _optional("</function>"), "</tool_call>", _QWEN_NEXT),
    ),
    closing=("</tool_call>",),
)
# What no template writes, but models do: Qwen3-Coder often leaves out `<tool_call>`.
_SLIPS = (
    replace(_QWEN_XML, opening=("<function=",), head=(_NAME, ">"), separator=("<function=",)),
)

# Those of one name are read together.
CALL_FORMATS = (
    HERMES,
    _QWEN_XML,
    CallFormat(
        "GLM",
        ("<tool_call>",),
        (_NAME, Regex("(?P<next><)")),
        Tags(
            Pattern(SPACING, "<arg_key>", _KEY, "</arg_key>", "<arg_value>"),
            "</arg_value>",
            "</tool_call>",
        ),
        separator=("<tool_call>",),
    ),
    CallFormat(
        "Mistral",
        ("[TOOL_CALLS]",),
        (_NAME, Regex(r"(?:\[CALL_ID\]\w{1,64}+)?+"), "[ARGS]", "{"),
        "object",
        separator=("[TOOL_CALLS]",),
    ),
    _json_list("Mistral", ("[TOOL_CALLS]",)),
    _json_list("Granite", ("<|tool_call|>",)),
    _gpt_oss(" to="),
    _gpt_oss("<|channel|>", _WORD, "to="),
    _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    _deepseek(("function", "<｜tool▁sep｜>", _NAME, "```json"), "```"),
    _deepseek((_NAME, "<｜tool▁sep｜>")),
    _invoke("DeepSeek DSML", "｜DSML｜ ", "calls"),
    _invoke("DeepSeek DSML", "｜DSML｜", "function_calls"),
    _invoke("DeepSeek DSML", "｜DSML｜", "tool_calls"),
    _invoke("Muse", "atem:", "function_calls"),
    _inkling("<|message_model|>"),
    _inkling(SPACING),
    _python(("<|tool_call_start|>", "["), "]", "<|tool_call_end|>"),
    _python(("<function_calls>",), "</function_calls>"),
    _python((_optional("<|python_start|>"), "["), "]", "<|python_end|>"),
    LLAMA,
)


def thought_format(name: str) -> ThoughtFormat:
    """A model whose template shows no thought may still begin with `<think>`."""
    return next((it for it in THOUGHT_FORMATS if it.name == name), THINK)


def spelled_with(thought: ThoughtFormat, calls: Iterable[CallFormat]) -> str:
    """All the literals of these formats in one string, to look for a token's spelling in."""
    return "\0".join([*thought.literals, *(literal for form in calls for literal in form.literals)])


@functools.cache
def call_formats(name: str) -> tuple[CallFormat, ...]:
    """A family's own, then the two that any model may have picked up."""
    own = [it for it in (*CALL_FORMATS, *_SLIPS) if it.name == name]
    return tuple(dict.fromkeys([*own, HERMES, LLAMA]))
