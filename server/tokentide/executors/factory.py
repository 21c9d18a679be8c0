"""Builds the executor that the settings ask for."""

from tokentide.executors.protocol import Executor
from tokentide.executors.restarting import RestartingExecutor
from tokentide.executors.selection import start_engine
from tokentide.settings import Placement, Settings


def start_executor(settings: Settings) -> Executor:
    """One engine or two pools of them, each restarted when it fails. Raises `SetupError`."""
    pooled = (
        settings.context_executors
        or settings.generation_executors
        or settings.context_pool
        or settings.generation_pool
    )
    if not pooled:
        return _start_one(settings, Placement())

    from tokentide.executors.pooled import start_pools

    return start_pools(settings, _start_one)


def _start_one(settings: Settings, placement: Placement) -> Executor:
    return RestartingExecutor(lambda: start_engine(settings, placement), settings)
