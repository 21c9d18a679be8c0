"""Finds a model's files, on disk or on the hub, and reads its JSON. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from tokentide.errors import SetupError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
# Copies of the same model in other formats.
_OTHER_FORMATS = ["*/*", "consolidated*"]


def find_model(name: str, *, weights: bool) -> Path:
    """The folder of a local or hub model. Downloads what is missing; weights only if asked."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists():
        raise SetupError(f"model {name!r} is not a folder")

    from huggingface_hub import snapshot_download

    patterns = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
    try:
        return Path(
            snapshot_download(name, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS)
        )
    except Exception as error:  # The hub client's errors have no common base across its versions.
        raise SetupError(
            f"model {name!r} is not a folder and could not be downloaded from the Hugging Face hub "
            f"({type(error).__name__}); check the name, and set HF_TOKEN for a gated model"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """A model's JSON file; empty where it has none."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content
