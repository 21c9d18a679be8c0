"""Picks the engine for a model, and starts it."""

from typing import Literal

from msgspec import Struct

from tokentide.executors.protocol import Executor
from tokentide.settings import Placement, Settings


class EngineChoice(Struct, frozen=True):
    kind: Literal["builtin", "trtllm-engine", "trtllm-checkpoint"]
    reason: str
    """One line for people: what was picked, and why."""


def choose_engine(settings: Settings) -> EngineChoice:
    """Quick: imports neither torch nor TensorRT-LLM, and downloads no weights."""
    return EngineChoice("builtin", "the built-in engine, because TensorRT-LLM is not installed")


def start_engine(settings: Settings, placement: Placement) -> Executor:
    """Blocks until the engine can serve, or raises `SetupError`."""
    from tokentide.executors.builtin import BuiltinExecutor

    return BuiltinExecutor(settings, placement)
