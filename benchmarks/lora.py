"""What LoRA adapters cost through the ensemble, at one stream and at 256.

    python -m benchmarks.lora --plain

One server has 8 random adapters of rank 16 on all projections, and answers with and without them.
Requests take the adapters in turn. `--plain` also starts a server with LoRA off, to compare with.
The kinds take turns, in rounds, and their medians are compared.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks import common
from tests.support.server import Server, running_server, wait_until
from tokentide.bench import report
from tokentide.bench.ensemble import EnsembleWire
from tokentide.bench.figures import Measurement
from tokentide.bench.remote import RemoteTarget, default_processes
from tokentide.bench.runner import measure, warm_up
from tokentide.bench.workload import Load, PlannedRequest, Workload
from tokentide.model_files import find_checkpoint, read_json
from tokentide.request import Sampling
from tokentide.settings.fields import Settings
from tokentide_client import Client

_NAMES = [f"adapter-{index}" for index in range(8)]
_RANK = 16
_TOKENS = 128
_CACHE_TOKENS = 1 << 18
_ROW_LIMIT_S = 60
# By streams: the requests, and the least share of the base model's tokens/s with adapters.
_LOADS = {1: (3, 0.80), 256: (512, 0.85)}
_LEAST_UNUSED = 0.98


def write_adapter(folder: Path, config: dict[str, Any], rank: int, seed: int) -> None:
    """A random one in PEFT's format, for all projections of a Llama with this config."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    keys = config["num_key_value_heads"] * head_dim
    shapes = {
        "self_attn.q_proj": (heads * head_dim, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, heads * head_dim),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    rng, values = np.random.default_rng(seed), np.linspace(-0.04, 0.04, 256).astype(np.float16)
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            for half, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{half}.weight"
                tensors[key] = values[rng.integers(256, size=shape, dtype=np.uint8)]
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.partition(".")[2] for name in shapes]
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


class AdapterWire(EnsembleWire):
    _sent = 0

    def encode(self, planned: PlannedRequest, sampling: Sampling) -> dict[str, Any]:
        self._sent += 1
        return super().encode(planned, sampling) | {"lora": _NAMES[self._sent % len(_NAMES)]}


def _start(stack: ExitStack, settings: Settings, log: Path, **more: str) -> Server:
    values = {"cpu_threads": None, "kv_cache_tokens": _CACHE_TOKENS}
    values |= common.changed_settings(settings)
    running = running_server(settings.model, wait=False, **values | more)
    return stack.enter_context(common.logging_to(log, running))


def _connect(stack: ExitStack, server: Server, wire: type[EnsembleWire]) -> RemoteTarget:
    wait_until(lambda: server.process.poll() is not None or "\nReady" in server.log(), "serve", 400)
    if server.process.poll() is not None:
        raise RuntimeError(f"serve exited:\n{server.log_tail()}")
    target = RemoteTarget(wire(server.grpc_url), default_processes(max(_LOADS)))
    return stack.enter_context(closing(target))


def _load_adapters(server: Server) -> None:
    """Their answers must differ, or the figures would be the base model's."""
    with Client(server.grpc_url) as client:
        handles = [
            client.submit([5, 6, 7], max_tokens=4, ignore_eos=True, logprobs=True, lora=name)
            for name in (None, *_NAMES)
        ]
        answers = [tuple(handle.result().logprobs or ()) for handle in handles]
    if len(set(answers)) < len(answers) or not np.isfinite(answers).all():
        raise RuntimeError(f"the adapters' log-probabilities should all differ, got {answers}")
    common.progress(f"{len(_NAMES)} adapters are loaded, and each gives other log-probabilities")


def _measure(
    target: RemoteTarget, streams: int, shrink: int, rng: np.random.Generator
) -> Measurement:
    workload = Workload(input_tokens=_TOKENS // shrink, output_tokens=_TOKENS // shrink)
    requests = max(_LOADS[streams][0] // shrink, 1)
    load = Load(concurrency=max(streams // shrink, 1), requests=requests)
    warm_up(target, workload, load, rng, 1)
    result = measure(target, workload, load, rng)
    if result.failed:
        raise RuntimeError(f"{result.failed} requests failed: {result.errors}")
    return result


def _describe(result: Measurement) -> str:
    text = f"{result.tokens_per_s:,.0f} tokens/s"
    if result.per_token_ms and result.first_token_ms:
        text += f", {result.per_token_ms.p50:.2f} ms a token"
        text += f", the first after {result.first_token_ms.p50:.0f} ms"
    return text


def _compare(streams: int, rates: dict[str, list[float]]) -> Iterator[str]:
    medians = {kind: statistics.median(each) for kind, each in rates.items()}
    base = "off" if "off" in medians else "unused"
    for kind, least in ("adapters", _LOADS[streams][1]), ("unused", _LEAST_UNUSED):
        if kind != base and kind in medians and base in medians:
            yield (
                f"{streams} streams, {kind} / {base}: {medians[kind]:,.0f} / {medians[base]:,.0f}"
                f" = {medians[kind] / medians[base]:.1%} (target: {least:.0%})"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    common.add_model_flags(parser, "lora")
    parser.add_argument("--plain", action="store_true", help="start a server without LoRA too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shrink", type=int, default=1, help="divides all sizes, to rehearse")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    failures: list[str] = []
    rows: list[dict[str, Any]] = []
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        settings = common.model_settings(args.model, args.config, Path(scratch))
        (adapters := Path(scratch, "adapters")).mkdir()
        server = _start(stack, settings, args.out / "lora.log", lora_dir=str(adapters))
        plain = _start(stack, settings, args.out / "plain.log") if args.plain else None
        config = read_json(find_checkpoint(settings.model_source, weights=False) / "config.json")
        for seed, name in enumerate(_NAMES):
            write_adapter(adapters / name, config, _RANK, seed)
        targets = {
            "unused": _connect(stack, server, EnsembleWire),
            "adapters": _connect(stack, server, AdapterWire),
        }
        common.progress(targets["unused"].description)
        if plain:
            with common.surviving("starting the plain server", failures):
                targets["off"] = _connect(stack, plain, EnsembleWire)
        with common.surviving("loading", failures), common.time_limit(_ROW_LIMIT_S, "loading"):
            _load_adapters(server)
        for streams in _LOADS:
            rates: dict[str, list[float]] = defaultdict(list)
            for _, (kind, target) in product(range(args.rounds), targets.items()):
                label = f"{streams} streams, {kind}"
                with common.surviving(label, failures), common.time_limit(_ROW_LIMIT_S, label):
                    result = _measure(target, streams, args.shrink, rng)
                    rates[kind].append(result.tokens_per_s)
                    common.progress(f"{label}: {_describe(result)}")
                    rows.append({"streams": streams, "lora": kind, "measurement": result})
                    about = {"machine": common.describe_machine(), "rows": rows}
                    report.write_json(args.out / "lora.json", [], about)
            print(*_compare(streams, rates), sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
