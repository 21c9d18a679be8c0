"""Reads one call's name and arguments, and writes the arguments as JSON while they come."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokentide.text.replies.argument_types import is_listed, typed, types_of
from tokentide.text.replies.formats import CallFormat, Tags
from tokentide.text.replies.literals import Literals, as_json, escaped
from tokentide.text.replies.scanner import (
    SPACING,
    MismatchError,
    Regex,
    Scanner,
    Sink,
    Step,
    any_of,
    pattern_of,
)

Functions = Mapping[str, Mapping[str, Any]]
"""The schema of each function's parameters, by its name."""

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_NULL = Regex("(?:null|None)")


class CallParser:
    """Raises `MismatchError` at the first sign that the text is no call of a known function."""

    def __init__(
        self, scanner: Scanner, form: CallFormat, functions: Functions, out: Sink, name: str | None
    ) -> None:
        self.name = name
        self._scanner = scanner
        self._form = form
        self._functions = functions
        self._out = out
        self._literals = Literals(scanner, form.quote, form.arguments == "keywords")

    def read(self) -> Step[None]:
        """Begins after the format's head."""
        arguments = self._form.arguments
        if isinstance(arguments, Tags):
            return self._tagged(arguments)
        if arguments == "envelope":
            return self._envelope()
        return self._members("}", ":") if arguments == "object" else self._members(")", "=")

    @property
    def _parameters(self) -> Mapping[str, Any]:
        return self._functions[self.name] if self.name else {}

    def _envelope(self) -> Step[None]:
        literals, count, has_arguments = self._literals, 0, False
        while not (has_arguments and (yield from self._at_closing())) and (
            yield from literals.has_item("}", count)
        ):
            key = yield from literals.key(":")
            count += 1
            if key == "name" and self.name is None:
                name = _string_in((yield from literals.whole_value()))
                if name not in self._functions:
                    raise MismatchError
                self.name = name
            elif key in _ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                yield from self._enveloped_arguments()
            elif key in ("type", "id"):
                yield from literals.whole_value()
            else:
                raise MismatchError
        if self.name is None:
            raise MismatchError
        if not has_arguments:
            self._out("{}")

    def _at_closing(self) -> Step[bool]:
        """Small models forget the envelope's own brace."""
        closing = self._form.closing[-1:]
        return bool(closing and (yield from self._scanner.look(pattern_of(SPACING, *closing))))

    def _enveloped_arguments(self) -> Step[None]:
        if (yield from self._scanner.spaces()) == "{":
            self._scanner.take(1)
            yield from self._members("}", ":")
            return
        written = yield from self._literals.whole_value()
        value = "{}" if written in ("null", '""') else as_json(_string_in(written))
        if not value or value[0] != "{":
            raise MismatchError
        self._out(value)

    def _members(self, end: str, sign: str) -> Step[None]:
        literals, out, count = self._literals, self._out, 0
        out("{")
        while (yield from literals.has_item(end, count)):
            key = yield from literals.key(sign)
            out(f'{", " if count else ""}"{key}": ')
            count += 1
            is_string = literals.begins_string((yield from self._scanner.spaces()))
            # Small models often quote a number.
            if (
                is_string
                and (types := types_of(self._parameters, _string_in(f'"{key}"')))
                and "string" not in types
            ):
                out(typed(_string_in((yield from literals.whole_value())), types))
            else:
                yield from literals.value(out)
        out("}")

    def _tagged(self, tags: Tags) -> Step[None]:
        scanner, out, count = self._scanner, self._out, 0
        empty = pattern_of(SPACING, tags.value_end)
        null = pattern_of(SPACING, _NULL, tags.value_end)
        given: set[str] = set()
        out("{")
        while found := (yield from scanner.match(tags.key)):
            given.add(key := found["key"].strip())
            types = types_of(self._parameters, key)
            if found.groupdict().get("is_text") == "true" and (not types or "string" in types):
                types = {"string"}
            # Where no text is allowed, an empty tag is how a model leaves a value out.
            is_unset = bool(types) and "string" not in types and (yield from scanner.match(empty))
            if is_unset and "null" not in types:
                continue
            out(f'{", " if count else ""}"{escaped(key)}": ')
            count += 1
            if is_unset or ("null" in types and (yield from scanner.match(null))):
                out("null")
            elif types - {"null"} == {"string"}:
                out('"')
                yield from self._bare_text(tags, given, lambda text: out(escaped(text)))
                out('"')
            else:
                parts: list[str] = []
                yield from self._bare_text(tags, given, parts.append)
                out(typed("".join(parts), types))
        is_closed = yield from scanner.match(pattern_of(SPACING, tags.end))
        if not (is_closed or (yield from self._at_sure_end(tags))):
            raise MismatchError
        out("}")

    def _bare_text(self, tags: Tags, given: set[str], out: Sink) -> Step[None]:
        scanner, stops, value_end = self._scanner, [tags.value_end], pattern_of(tags.value_end)
        if tags.padded:
            stops.append("\n<")
            value_end = pattern_of(Regex(f"\n?+{value_end.compiled.pattern}"))
            yield from scanner.match(pattern_of("\n"))
        while (yield from scanner.until(any_of(*stops), out)):
            end = yield from scanner.match(value_end)
            if (yield from self._value_ends(tags, given, is_closed=bool(end))):
                return
            out(end[0] if end else scanner.take(1))  # Values have no escapes, and this one is XML.
        raise MismatchError

    def _value_ends(self, tags: Tags, given: set[str], *, is_closed: bool) -> Step[bool]:
        """Without its end tag, only before a parameter that the call still lacks, or its end."""
        if found := (yield from self._scanner.look(tags.key)):
            key = found["key"].strip()
            return is_closed or (key not in given and is_listed(self._parameters, key))
        if is_closed and (yield from self._scanner.look(pattern_of(SPACING, tags.end))):
            return True
        return (yield from self._at_sure_end(tags))

    def _at_sure_end(self, tags: Tags) -> Step[bool]:
        return bool(tags.sure_end and (yield from self._scanner.look(tags.sure_end)))


def _string_in(value: str) -> str:
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        raise MismatchError from None
