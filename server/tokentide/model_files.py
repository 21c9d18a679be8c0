"""Finds a model's files, on disk or on the hub, and reads its JSON. Imports no torch."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokentide.errors import SetupError

_SMALL_FILES = [
    *("*config*.json", "*token*.json", "*.safetensors.index.json", "chat_template*"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken", "*.py"),
]
# Copies of the same model in other formats.
_OTHER_FORMATS = ["*/*", "consolidated*"]
_HUB_TIMEOUT_S = 10
_PARALLEL_DOWNLOADS = 8


def find_model(name: str, *, weights: bool) -> Path:
    """The folder of a local or hub model. Downloads what is missing; weights only if asked."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists():
        raise SetupError(f"model {name!r} is not a folder")

    patterns = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
    try:
        return _download(name, patterns)
    except Exception as error:  # The hub client's errors have no common base across its versions.
        raise SetupError(
            f"model {name!r} is not a folder and could not be downloaded from the Hugging Face hub "
            f"({type(error).__name__}); check the name, and set HF_TOKEN for a gated model"
        ) from error


def _download(name: str, patterns: list[str]) -> Path:
    """File by file, since mirrors of the hub often lack the listing that a snapshot asks for."""
    from huggingface_hub import hf_hub_download, model_info, snapshot_download
    from huggingface_hub.utils import filter_repo_objects

    wanted: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": _OTHER_FORMATS}
    try:
        listed = model_info(name, timeout=_HUB_TIMEOUT_S).siblings or []
    except Exception as error:
        try:
            return Path(snapshot_download(name, local_files_only=True, **wanted))
        except OSError:
            raise error from None
    files = filter_repo_objects([file.rfilename for file in listed], **wanted)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        paths = list(pool.map(lambda file: hf_hub_download(name, file), files))
    return Path(paths[0]).parent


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
