"""Gives an argument the type that its schema asks for, where a format leaves that open."""

from collections.abc import Mapping
from typing import Any

from tokentide.json_text import ref_target
from tokentide.text.replies.literals import as_json, escaped

# These bound the work for each argument, whatever the schema holds.
_MOST_NODES, _LONGEST_REFERENCE = 64, 1024
_UNIONS = ("anyOf", "oneOf")
_TYPING_KEYWORDS = {"type", "const", "enum", "$ref", "not", "allOf", *_UNIONS}
_TYPE_OF_VALUE = {
    str: "string",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_TYPE_BY_FIRST_CHARACTER = {
    '"': "string",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
    "[": "array",
    "{": "object",
}


def types_of(parameters: Mapping[str, Any], key: str) -> set[str]:
    """The JSON types that a parameter may have, with integers as numbers. Empty if unknown."""
    own = _schemas_of(parameters, key) or [parameters.get("additionalProperties")]
    types: set[str] = set()
    for node in _alternatives(own, parameters):
        options = [it for word in _UNIONS for it in _first(node.get(word))]
        if "type" not in node and any(map(_is_untyped, options)):
            return set()  # Such as pydantic's `Any | None`.
        named = node.get("type")
        types.update(it for it in _first(named) or [named] if isinstance(it, str))
        values = [node["const"]] if "const" in node else _first(node.get("enum"))
        types.update(_TYPE_OF_VALUE.get(type(value), "number") for value in values)
    return {"number" if name == "integer" else name for name in types}


def is_listed(parameters: Mapping[str, Any], key: str) -> bool:
    return bool(_schemas_of(parameters, key))


def typed(text: str, types: set[str]) -> str:
    """Bare text as JSON: a value of one of the types if it spells one, and otherwise a string."""
    if value := as_json(text):
        found = _TYPE_BY_FIRST_CHARACTER.get(value[0], "number")
        if found != "string" and (not types or found in types):
            return value
    return f'"{escaped(text)}"'


def _schemas_of(parameters: Mapping[str, Any], key: str) -> list[Any]:
    owners = _alternatives([parameters], parameters)
    listed = [it["properties"] for it in owners if isinstance(it.get("properties"), dict)]
    return [it[key] for it in listed if key in it]


def _is_untyped(option: object) -> bool:
    if not isinstance(option, dict):
        return option is True
    return not option.keys() & _TYPING_KEYWORDS


def _alternatives(start: list[Any], root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """These schemas, and those that they refer to or are composed of."""
    nodes = [node for node in start if isinstance(node, dict)]
    for node in nodes:
        if len(nodes) > _MOST_NODES:
            break
        parts = [part for word in (*_UNIONS, "allOf") for part in _first(node.get(word))]
        if isinstance(reference := node.get("$ref"), str):
            parts.append(ref_target(root, reference[:_LONGEST_REFERENCE]))
        nodes += [it for it in parts if isinstance(it, dict)]
    return nodes


def _first(items: object) -> list[Any]:
    return items[:_MOST_NODES] if isinstance(items, list) else []
