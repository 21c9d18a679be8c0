"""Finds a model's files, on disk or on the hub, and reads its JSON. Imports no torch."""

import errno
import fnmatch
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
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def find_model(name: str, *, weights: bool) -> Path:
    """The folder of a local or hub model. Downloads what is missing; weights only if asked."""
    if folder := local_folder(name):
        return folder
    patterns = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
    try:
        return _download(name, patterns)
    except Exception as error:  # The hub client's errors have no common base across its versions.
        raise SetupError(
            f"model {name!r} is not a folder and could not be downloaded from the Hugging Face hub "
            f"{_explain(error)}"
        ) from error


def local_folder(name: str) -> Path | None:
    """None for what may be a hub name. Raises `SetupError` for what can be neither."""
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path.resolve()
    except (OSError, RuntimeError) as error:
        raise SetupError(f"cannot open the model {name!r}: {error}") from None
    if path.is_file():
        raise SetupError(f"model {name!r} is a file; give the folder that holds its config.json")
    if "://" in name:
        raise SetupError(f"model {name!r} is a URL; give a folder, or a hub name as OWNER/NAME")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise SetupError(f"model {name!r} is not a folder")
    return None


def _explain(error: Exception) -> str:
    """The cause in brackets, and the remedy."""
    kind = type(error).__name__
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return f"({error}); set HF_HOME to a writable folder with room"
    if kind == "OfflineModeIsEnabled":
        return "(HF_HUB_OFFLINE is set, and it is not in the cache); check the name"
    if any(word in kind for word in ("Connect", "Timeout", "Proxy", "SSL")):
        return f"({kind}); check the network, or give a local folder"
    status = getattr(getattr(error, "response", None), "status_code", None)
    cause = f"HTTP {status}" if status else kind
    return f"({cause}); check the name, and set HF_TOKEN for a gated model"


def _download(name: str, patterns: list[str]) -> Path:
    """File by file, since mirrors of the hub often lack the listing that a snapshot asks for."""
    from huggingface_hub import hf_hub_download, model_info, snapshot_download

    wanted: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": _OTHER_FORMATS}
    try:
        listed = model_info(name, timeout=_HUB_TIMEOUT_S).siblings or []
    except Exception as error:
        try:
            return Path(snapshot_download(name, local_files_only=True, **wanted))
        except OSError:
            raise error from None
    first, *others = (
        file.rfilename
        for file in listed
        if _matches(file.rfilename, patterns) and not _matches(file.rfilename, _OTHER_FORMATS)
    )
    folder = Path(hf_hub_download(name, first)).parent  # Of the current revision.
    missing = [file for file in others if not (folder / file).exists()]
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(lambda file: hf_hub_download(name, file), missing))
    return folder


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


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
