"""Stream text from language models through Triton Inference Server."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokentide.in_process import AsyncLocalClient, LocalClient

__all__ = ["AsyncLocalClient", "LocalClient"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imported on first use, so that commands and Triton's models start without them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokentide import in_process

    return getattr(in_process, name)
