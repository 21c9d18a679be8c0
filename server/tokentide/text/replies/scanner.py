"""Lets a parser be written as plain steps, though its text comes in pieces.

A step is a generator that yields when it needs more text. None decides before the text allows only
one outcome, so how the text was cut makes no difference. Each looks a bounded way ahead, and what
was consumed is never read again, so the time is linear.
"""

import functools
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], object]


class MismatchError(Exception):
    """The text is not what the parser took it for."""


class Regex(str):
    """A part of a `Pattern` that is no literal. It must match a bounded length."""


class Pattern:
    """Parts in a row, with or without spacing between them. A group `next` is not consumed.

    The last part must not be optional, or a match would depend on how much text had come.
    """

    def __init__(self, *parts: str) -> None:
        self.parts = parts
        self.literals = [part for part in parts if not isinstance(part, Regex)]

    @functools.cached_property
    def compiled(self) -> regex.Pattern[str]:
        parts = (part if isinstance(part, Regex) else regex.escape(part) for part in self.parts)
        return regex.compile(r"\s{0,128}+".join(parts))


SPACING = Regex("")
"""Begins a pattern that may follow spacing."""
END = Regex(r"(?P<end>\Z)")
"""The end of the whole text, and not just of what has come."""
_SPACES = regex.compile(r"\s*")


@functools.cache
def pattern_of(*parts: str) -> Pattern:
    """For the parts of a format, so that each is compiled once."""
    return Pattern(*parts)


@functools.cache
def any_of(*literals: str) -> regex.Pattern[str]:
    """One may occur inside another only at its end."""
    return regex.compile("|".join(map(regex.escape, literals)))


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._recorded: list[str] | None = None

    def add(self, text: str, *, last: bool) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        self._ended = last

    def record(self) -> list[str]:
        """Gives a list that gathers what is consumed, until the next call or `stop_recording`."""
        self._recorded = []
        return self._recorded

    def stop_recording(self) -> None:
        self._recorded = None

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self._recorded is not None and text:
            self._recorded.append(text)
        return text

    def take_all(self) -> str:
        return self.take(len(self._text))

    def peek(self) -> Step[str]:
        """The next character. Empty at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def look(self, pattern: Pattern) -> Step[regex.Match[str] | None]:
        while True:
            found = pattern.compiled.match(self._text, self._at, partial=not self._ended)
            if not found or self._ended or not (found.partial or found.lastgroup == "end"):
                return found
            yield

    def consume(self, found: regex.Match[str]) -> None:
        """Takes what `look` has just found."""
        self.take(
            (found.start("next") if "next" in found.re.groupindex else found.end()) - self._at
        )

    def match(self, pattern: Pattern) -> Step[regex.Match[str] | None]:
        if found := (yield from self.look(pattern)):
            self.consume(found)
        return found

    def expect(self, pattern: Pattern) -> Step[regex.Match[str]]:
        if found := (yield from self.match(pattern)):
            return found
        raise MismatchError

    def run(self, characters: regex.Pattern[str], sink: Sink) -> Step[str]:
        """Passes on a run such as `[a-z]*`. Gives the character after it, which stays."""
        while True:
            found = characters.match(self._text, self._at)
            if found and found.end() > self._at:
                sink(self.take(found.end() - self._at))
            if self._at < len(self._text) or self._ended:
                return self._text[self._at : self._at + 1]
            yield

    def spaces(self) -> Step[str]:
        """Skips spacing. Gives the character after it."""
        return self.run(_SPACES, len)

    def until(self, markers: regex.Pattern[str], sink: Sink) -> Step[str]:
        """Passes on the text before a marker. Gives the marker, which stays. Empty at the end."""
        while True:
            found = markers.search(self._text, self._at, partial=not self._ended)
            if text := self.take((found.start() if found else len(self._text)) - self._at):
                sink(text)
            if found and not found.partial:
                return found[0]
            if self._ended:
                return ""
            yield
