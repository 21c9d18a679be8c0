"""What a deployment uses: each process's cores and memory, and the GPU's share for KV blocks."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tokentide.executors.gpus import visible_gpus
from tokentide.model_files import find_model
from tokentide.results import Stats

# The first word that a command line holds names the process.
_ROLES = {
    "/preprocessing/": "preprocessing",
    "/postprocessing/": "postprocessing",
    "/tensorrt_llm/": "tensorrt_llm",
    "tokentide.engine": "engine",
    "tokentide gateway": "gateway",
    "tokentide.gateway": "gateway",
}
_BF16_BYTES = 2


class Use(NamedTuple):
    role: str
    cores: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.role} {self.cores:.0%} {self.peak_mb:.0f} MB"


@contextmanager
def watching_descendants() -> Iterator[list[Use]]:
    """The list is filled at the end, with one entry for each process of the deployment."""
    before = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if role := _role(process):
                before[process] = role, _cpu_s(process)
    uses: list[Use] = []
    start_s = time.monotonic()
    yield uses
    wall_s = time.monotonic() - start_s
    for process, (role, cpu_s) in before.items():
        with suppress(psutil.Error, OSError):
            uses.append(Use(role, (_cpu_s(process) - cpu_s) / wall_s, _peak_bytes(process) / 1e6))
    uses.sort()


def _role(process: psutil.Process) -> str | None:
    command = " ".join(process.cmdline())
    if "keeper" in command:  # It only waits for the command that it quotes.
        return None
    if command.partition(" ")[0].endswith("tritonserver"):
        return "triton"
    role = next((role for word, role in _ROLES.items() if word in command), None)
    parent = process.parent()
    return role or ("gateway" if parent and _role(parent) == "gateway" else None)


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _peak_bytes(process: psutil.Process) -> int:
    """Resident memory: the peak since the start where the kernel tells, or else the present."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return max(int(peak[1]) * 1024 if peak else 0, process.memory_info().rss)


def describe_cache(model: str, stats: Stats) -> str:
    """On a GPU, for a Llama-shaped model in 16 bits, also its share of what the weights leave."""
    tokens = stats.max_kv_blocks * stats.tokens_per_block
    text = f"the KV cache holds {tokens:,} tokens"
    gpus = visible_gpus()
    if not (stats.gpu_memory_bytes and gpus and gpus[0].total_bytes) or stats.executors:
        return text
    with suppress(KeyError, OSError):
        config = json.loads((find_model(model, weights=False) / "config.json").read_bytes())
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
        keys = config["num_key_value_heads"] * head_size
        layer = 2 * (config["num_attention_heads"] * head_size + keys)
        layer += 3 * config["intermediate_size"]
        embeddings = config["vocab_size"] * (1 if config.get("tie_word_embeddings") else 2)
        left = gpus[0].total_bytes - _BF16_BYTES * hidden * (layers * layer + embeddings)
        cache = _BF16_BYTES * tokens * layers * 2 * keys
        text += f" in {cache / 1e9:.1f} GB, {cache / left:.1%} of what the weights leave"
    return text
