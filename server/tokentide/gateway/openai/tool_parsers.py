"""Finds tool calls in a reply as it streams. How the text was cut makes no difference."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from tokentide.json_text import parse_json


class CallPiece(NamedTuple):
    name: str | None
    """Set on the piece that begins a call. The others go on with the latest call."""
    arguments: str


class Parser(Protocol):
    @property
    def within_call(self) -> bool:
        """Whether a call has been begun, and its arguments are not whole yet."""

    def feed(self, text: str, *, last: bool) -> Iterator[str | CallPiece]:
        """What is now certain: plain text, and pieces of calls."""


class _ObjectScanner:
    """Finds where a JSON object ends, given its text piece by piece."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def end_in(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
                if not self._depth:
                    return index + 1
        return None


class ForcedParser:
    """Reads what the grammar lets the model write: `{"name": …, "arguments": {…}}`, or a list."""

    _HEAD = re.compile(r'"name"\s*:\s*("[^"]*")\s*,\s*"arguments"\s*:\s*(?=\{)')

    def __init__(self) -> None:
        self._pending = ""
        self._arguments: _ObjectScanner | None = None

    @property
    def within_call(self) -> bool:
        return self._arguments is not None

    def feed(self, text: str, *, last: bool) -> Iterator[str | CallPiece]:
        self._pending += text
        while self._pending:
            name = None
            if self._arguments is None:
                head = self._HEAD.search(self._pending)
                if not head:
                    return
                name, self._pending = json.loads(head[1]), self._pending[head.end() :]
                self._arguments = _ObjectScanner()
            end = self._arguments.end_in(self._pending)
            yield CallPiece(name, self._pending[:end])
            if end is None:
                self._pending = ""
            else:
                self._pending, self._arguments = self._pending[end:], None


class AutoParser:
    """Reads the calls that a model makes by itself. A call is passed on once it is whole and valid.

    Hermes and Qwen write `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, anywhere. Llama 3
    begins its reply with `{"name": …, "parameters": {…}}`, and puts `;` between calls.
    """

    within_call = False

    _OPEN, _CLOSE = "<tool_call>", "</tool_call>"
    _TAGGED = re.compile(r"<tool_call>\s*(?=\{)")
    _BARE = re.compile(r'\s*(?:;\s*)?(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")')
    _BARE_STARTS = tuple(
        f'{tag}{{"{key}"' for tag in ("", "<|python_tag|>") for key in ("name", "type")
    )

    def __init__(self, may_call: Callable[[str, dict[str, Any]], bool], *, parallel: bool) -> None:
        """`may_call` takes a name and arguments. A call that it turns down stays text."""
        self._may_call = may_call
        self._parallel = parallel
        self._calls = 0
        self._pending = ""
        self._may_be_bare = True
        self._may_close = False
        self._object: _ObjectScanner | None = None
        self._opening = ""
        self._scanned = ""

    def feed(self, text: str, *, last: bool) -> Iterator[str | CallPiece]:
        self._pending += text
        while self._pending:
            before = (len(self._pending), self._object, self._may_close)
            if self._object:
                yield from self._read_object(self._object)
            elif self._may_close:
                self._read_close()
            else:
                yield from self._read_text()
            if before == (len(self._pending), self._object, self._may_close):
                break
        if last:
            rest = self._opening + self._scanned + self._pending
            only_spacing_after_call = self._calls and self._may_be_bare and not rest.strip()
            if rest and not only_spacing_after_call:
                yield rest

    def _read_text(self) -> Iterator[str]:
        pending = self._pending
        if self._may_be_bare:
            if bare := self._BARE.match(pending):
                self._begin_object(0, bare.end())
                return
            squeezed = "".join(pending.split()).removeprefix(";")
            if any(start.startswith(squeezed) for start in self._BARE_STARTS):
                return
            self._may_be_bare = False
        # Spacing before a call is dropped with its tag, so spacing is held back too.
        if tagged := self._TAGGED.search(pending):
            text = pending[: tagged.start()].rstrip()
            self._begin_object(len(text), tagged.end())
        else:
            head, bracket, tail = pending.rpartition("<")
            may_open = bracket and self._OPEN.startswith(bracket + tail.rstrip())
            text = (head if may_open else pending).rstrip()
            self._pending = pending[len(text) :]
        if text:
            yield text

    def _begin_object(self, opening_start: int, start: int) -> None:
        self._opening, self._pending = self._pending[opening_start:start], self._pending[start:]
        self._object = _ObjectScanner()

    def _read_object(self, scanner: _ObjectScanner) -> Iterator[str | CallPiece]:
        end = scanner.end_in(self._pending)
        self._scanned += self._pending[:end]
        self._pending = "" if end is None else self._pending[end:]
        if end is None:
            return
        call = self._as_call(self._scanned)
        if call is None:
            yield self._opening + self._scanned
        else:
            self._calls += 1
            if self._parallel or self._calls == 1:
                yield call
        self._may_be_bare = self._may_close = call is not None
        self._object, self._opening, self._scanned = None, "", ""

    def _read_close(self) -> None:
        text = self._pending.lstrip()
        if text.startswith(self._CLOSE):
            self._pending, self._may_close = text[len(self._CLOSE) :], False
        else:
            self._may_close = self._CLOSE.startswith(text)

    def _as_call(self, text: str) -> CallPiece | None:
        try:
            call = parse_json(text)
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = parse_json(arguments)
        except ValueError:
            return None
        name = call.get("name")
        if (
            isinstance(name, str)
            and isinstance(arguments, dict)
            and call.keys() <= {"type", "id", "name", "arguments", "parameters"}
            and self._may_call(name, arguments)
        ):
            return CallPiece(name, json.dumps(arguments, ensure_ascii=False))
        return None
