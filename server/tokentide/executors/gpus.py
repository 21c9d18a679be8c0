"""The NVIDIA GPUs that this process may use, found without loading CUDA."""

import csv
import os
import subprocess

from msgspec import Struct

_QUERY = "--query-gpu=index,uuid,name,memory.total,memory.free,driver_version"
_TIMEOUT_S = 20


class Gpu(Struct, frozen=True):
    visible_as: str
    """What selects it in CUDA_VISIBLE_DEVICES."""
    name: str
    total_bytes: int = 0
    """0 where the driver does not tell, as for a MIG slice."""
    free_bytes: int = 0
    driver: str = ""


def visible_gpus() -> list[Gpu]:
    """In CUDA's order. Empty without a working driver."""
    rows = _query_driver()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [row[0] for row in rows] if chosen is None else chosen.replace(" ", "").split(",")
    gpus = []
    for name in names:
        row = next((r for r in rows if name == r[0] or (name[4:] and r[1].startswith(name))), None)
        if row:
            gpus.append(Gpu(name, row[2], _bytes(row[3]), _bytes(row[4]), row[5]))
        elif rows and name.startswith("MIG-"):
            gpus.append(Gpu(name, "MIG slice", driver=rows[0][5]))
        else:
            break  # CUDA ignores everything from the first invalid entry on.
    return gpus


def _query_driver() -> list[list[str]]:
    try:
        output = subprocess.run(
            ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"],
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [row for row in csv.reader(output.splitlines(), skipinitialspace=True) if len(row) == 6]


def _bytes(mebibytes: str) -> int:
    return int(mebibytes) << 20 if mebibytes.isdigit() else 0
