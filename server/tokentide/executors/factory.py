"""Builds the executor that the settings ask for."""

from tokentide.executors.pooled import start_pools
from tokentide.executors.protocol import Executor
from tokentide.executors.restarting import RestartingExecutor
from tokentide.executors.selection import start_engine
from tokentide.settings import Placement, Settings


def uses_pools(settings: Settings) -> bool:
    return bool(
        settings.context_executors
        or settings.generation_executors
        or settings.context_pool
        or settings.generation_pool
    )


def start_executor(settings: Settings) -> Executor:
    """One engine or two pools of them, each restarted when it fails. Raises `SetupError`."""
    if not uses_pools(settings):
        return _start_one(settings, Placement())

    return start_pools(settings, _start_one)


def _start_one(settings: Settings, placement: Placement) -> Executor:
    return RestartingExecutor(lambda: start_engine(settings, placement), settings)
