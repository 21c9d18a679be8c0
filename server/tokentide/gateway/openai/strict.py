"""Holds the calls that a model makes by itself to the schemas of `strict` functions.

No guide applies under `tool_choice: auto`, since the model may answer in words. So each call is
checked afterwards, by the library that would have guided it, whose work on a schema is bounded.
"""

import functools
import json
from typing import Any

from tokentide.gateway.errors import invalid


class ArgumentCheck:
    def __init__(self, schema: dict[str, Any], param: str) -> None:
        """May take seconds, mostly without the GIL."""
        import llguidance

        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(_canonical(schema))
            self._matcher = llguidance.LLMatcher(_byte_tokenizer(), grammar, log_level=0)
            cause = self._matcher.get_error()
        except ValueError as error:
            cause = str(error)
        if cause:
            raise invalid(param, f"cannot be enforced: {' '.join(cause.split()):.300}")

    def __call__(self, arguments: dict[str, Any]) -> bool:
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens([*_canonical(arguments).encode()]) and matcher.is_accepting()


def _canonical(value: object) -> str:
    """A grammar takes properties only in the order of its schema, so both are sorted."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


@functools.cache
def _byte_tokenizer() -> Any:
    import llguidance

    return llguidance.LLTokenizer("byte")
