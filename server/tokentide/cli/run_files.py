"""The files of one run of `serve`, and their removal however that run ends.

A run holds a lock while it lives. Files under a name whose lock is free belong to nobody. The lock
lies in /dev/shm beside what it guards, since containers may share that folder and nothing else.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import stat
import tempfile
from pathlib import Path

from tokentide.errors import SetupError

_SHM = Path("/dev/shm")
_RUN_NAME = re.compile(r"tokentide_run_[0-9a-f]{12}")


def private_folder() -> Path:
    """A temporary folder that only this user can write. Triton executes what lies in it."""
    folder = Path(tempfile.gettempdir(), f"tokentide-serve-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise SetupError(f"{folder} is open to other users; remove it, or set TMPDIR")
    return folder


class RunFiles:
    def __init__(self) -> None:
        remove_abandoned()
        self._name = f"tokentide_run_{secrets.token_hex(6)}"
        self.folder = private_folder() / self._name
        self.shm_prefix = f"{self._name}_region_"
        # Locked before it gets its name, so that no other run can take it for abandoned.
        draft = _SHM / f".{self._name}"
        try:
            self._lock = draft.open("x")
        except OSError as error:
            raise SetupError(f"Triton needs to write to {_SHM}: {error.strerror}") from None
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        draft.rename(_lock_path(self._name))

    def remove_regions(self) -> None:
        """Remove the shared memory that a killed Triton left."""
        _remove_shm(self.shm_prefix)

    def close(self) -> None:
        _remove(self._name)
        self._lock.close()


def remove_abandoned() -> None:
    """Remove the files of this user's runs that have ended."""
    paths = [*_SHM.glob("tokentide_run_*"), *private_folder().iterdir()]
    for name in {match[0] for path in paths if (match := _RUN_NAME.match(path.name))}:
        if _is_abandoned(name):
            _remove(name)


def _is_abandoned(name: str) -> bool:
    try:
        with _lock_path(name).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return True
    except OSError:  # Held, or another user's.
        return False
    return True


def _lock_path(name: str) -> Path:
    return _SHM / f"{name}_lock"


def _remove(name: str) -> None:
    shutil.rmtree(private_folder() / name, ignore_errors=True)
    _remove_shm(name)


def _remove_shm(prefix: str) -> None:
    for path in _SHM.glob(f"{prefix}*"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            path.unlink()
