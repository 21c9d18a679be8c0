"""The three parsers of xgrammar's `Grammar` (python/xgrammar/grammar.py), on llguidance."""

from tensorrt_llm._decoding import parse_guide


class Grammar:
    @staticmethod
    def from_json_schema(schema):
        return parse_guide("JSON_SCHEMA", schema)

    @staticmethod
    def from_regex(regex_string):
        return parse_guide("REGEX", regex_string)

    @staticmethod
    def from_ebnf(ebnf_string):
        return parse_guide("EBNF_GRAMMAR", ebnf_string)
