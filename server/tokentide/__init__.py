"""Stream text from language models through Triton Inference Server."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokentide.in_process import AsyncLocalClient, LocalClient

__all__ = ["AsyncLocalClient", "LocalClient"]
__version__ = "0.1.0"

# Triton's stub looks in the working directory first, where a user's `random.py` would break it.
if "c_python_backend_utils" in sys.builtin_module_names:
    sys.path[:] = [folder for folder in sys.path if folder not in ("", ".")]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that commands and Triton's models start without them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokentide import in_process

    return getattr(in_process, name)
