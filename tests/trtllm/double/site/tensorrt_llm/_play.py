"""How this copy of the double was told to act, and the strictness that all its classes share."""

import dataclasses
import json
import os
import types
import typing
from pathlib import Path

from tensorrt_llm.version import __version__

SITE = Path(__file__).parents[1]
PLAY = json.loads((SITE / "play.json").read_text())
IS_1_3 = __version__ >= "1.3"


def record(name, **values):
    def plain(value):
        return (
            vars(value) if dataclasses.is_dataclass(value) else getattr(value, "name", str(value))
        )

    with (SITE / "calls.jsonl").open("a") as log:
        log.write(json.dumps({"name": name, "values": values}, default=plain) + "\n")


def record_process():
    names = ("CUDA_VISIBLE_DEVICES", "TRTLLM_NO_USAGE_STATS")
    record("process", pid=os.getpid(), **{name: os.environ.get(name) for name in names})


def take_fault():
    file = SITE / "fault"
    try:
        fault = file.read_text()
        file.unlink()
    except FileNotFoundError:
        return None
    return fault


def strict(cls):
    """A dataclass that rejects wrong types, as the bindings and pydantic do."""
    validate = getattr(cls, "__post_init__", None)

    def check(self):
        for field in dataclasses.fields(self):
            if not _matches(value := getattr(self, field.name), field.type):
                raise TypeError(f"{cls.__name__}(): incompatible argument {field.name}={value!r}")
        if validate:
            validate(self)

    cls.__post_init__ = check
    return dataclasses.dataclass(cls)


def _matches(value, kind):
    if kind is object:
        return True
    if isinstance(kind, types.UnionType):
        return any(_matches(value, option) for option in kind.__args__)
    if typing.get_origin(kind) is list:
        return type(value) is list and all(_matches(item, kind.__args__[0]) for item in value)
    return type(value) in ((int, float) if kind is float else (kind,))


def require(condition, message):
    """TLLM_CHECK, which reaches Python as a RuntimeError with a stack trace in its text."""
    if not condition:
        raise RuntimeError(f"[TensorRT-LLM][ERROR] Assertion failed: {message}\n1       0x7f00")
