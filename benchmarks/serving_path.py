"""Measure the serving path alone: real Triton and the three stages, around a scripted executor.

    python -m benchmarks.serving_path                     every part, about two minutes
    python -m benchmarks.serving_path --parts rate burst

The executor has no model and keeps a fixed pace, so whatever is lost is lost on the path. The exit
status is 1 if a target is missed.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np

from benchmarks import common
from tests.support.scripted_executor import ScriptedExecutor, write_scripted_repository
from tests.support.server import running_triton
from tokentide.bench.engine import EngineTarget
from tokentide.bench.ensemble import EnsembleWire, PlainWire
from tokentide.bench.figures import Measurement
from tokentide.bench.remote import RemoteTarget, default_processes
from tokentide.bench.runner import Target, measure
from tokentide.bench.workload import Load, Workload
from tokentide.errors import EngineError
from tokentide.settings.fields import DEFAULT_MODEL, Settings

STAGES = ("preprocessing", "tensorrt_llm", "postprocessing")
MB = 1e6
# Ten times the work may cost this many times as much: linear, with room for noise.
LINEAR = 12.0


class Figure(NamedTuple):
    name: str
    value: float
    least: float | None = None
    most: float | None = None

    @property
    def missed(self) -> bool:
        return not (self.least or -np.inf) <= self.value <= (self.most or np.inf)

    def __str__(self) -> str:
        target = f"at least {self.least:g}" if self.least else ""
        target = f"at most {self.most:g}" if self.most else target
        return f"{self.name:<62}{self.value:>10,.1f}  {target}{'  MISSED' * self.missed}"


class Deployment:
    def __init__(self, server: Any, target: Target) -> None:
        self.server = server
        self.target = target
        self.processes = [server.triton(), *map(server.stub, STAGES)]

    def cpu_s(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)

    def postprocessing_steps(self) -> int:
        url = f"{self.server.http_url}/v2/models/postprocessing/stats"
        [stats] = httpx.get(url, trust_env=False).json()["model_stats"]
        return int(stats["execution_count"])

    def peak_mb(self) -> float:
        peaks = (
            line.split()[1]
            for process in self.processes
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
            if line.startswith("VmHWM")
        )
        return sum(map(int, peaks)) * 1024 / MB


@contextmanager
def deployed(
    settings: Settings, streams: int, wire: Any = EnsembleWire, **script: Any
) -> Iterator[Deployment]:
    with tempfile.TemporaryDirectory() as folder:
        repository = write_scripted_repository(Path(folder), settings, **script)
        arguments = ["--disable-auto-complete-config", "--log-info=false"]
        with ExitStack() as stack:
            server = stack.enter_context(running_triton(repository, arguments=arguments))
            target = RemoteTarget(wire(server.grpc_url), default_processes(streams))
            with closing(target):
                yield Deployment(server, target)
            with redirect_stdout(None):  # Triton's log is shown only after a failure.
                stack.close()


def run(
    target: Target, streams: int, requests: int, prompt: int, reply: int, *, text: bool = True
) -> Measurement:
    workload = Workload(input_tokens=prompt, output_tokens=reply, text=text)
    load = Load(concurrency=streams, requests=requests)
    result = measure(target, workload, load, np.random.default_rng(0))
    if result.failed:
        raise EngineError(f"{result.failed} requests failed: {result.errors}")
    return result


def rate(settings: Settings) -> Iterator[Figure]:
    with deployed(settings, 128, steps_per_s=150) as deployment:
        result = run(deployment.target, 128, 128, 128, 1500)
    assert result.chunk_gap_ms
    yield Figure("128 streams, 150 steps/s: tokens/s", result.tokens_per_s, least=17_280)
    yield Figure("  p99 gap between chunks, ms", result.chunk_gap_ms.p99, most=75)


def plain(settings: Settings) -> Iterator[Figure]:
    with deployed(settings, 128, PlainWire, steps_per_s=150) as deployment:
        result = run(deployment.target, 128, 128, 128, 1500)
    assert result.chunk_gap_ms
    yield Figure("the same, a request for each stream: tokens/s", result.tokens_per_s, least=17_280)
    yield Figure("  p99 gap between chunks, ms", result.chunk_gap_ms.p99, most=200)
    yield Figure("  chunks/s", result.chunks_per_s)


def waves(settings: Settings) -> Iterator[Figure]:
    """The pace of Llama-3.1-8B on an H200, whose prefill steps leave the path nothing to carry."""
    script = {"steps_per_s": 103, "prompt_tokens_per_s": 45_000}
    with deployed(settings, 256, PlainWire, **script) as deployment:
        result = run(deployment.target, 256, 768, 128, 128, text=False)
        steps = deployment.postprocessing_steps()
    yield Figure("256 requests at a time, 128 in and out: tokens/s", result.tokens_per_s)
    yield Figure("  chunks/s", result.chunks_per_s)
    share = 100 * steps / (result.chunks_per_s * result.wall_s)
    yield Figure("  steps of postprocessing for 100 chunks", share)


def burst(settings: Settings) -> Iterator[Figure]:
    """A saturated GPU's pace: 20,000 tokens/s from a batch of 1,000, with 1,000 more queued."""
    script = {"steps_per_s": 20, "batch_size": 1000}
    with deployed(settings, 2000, **script) as deployment:
        result = run(deployment.target, 2000, 4000, 128, 128)
    assert result.chunk_gap_ms
    share = result.tokens_per_s / 200
    yield Figure("2,000 streams, 128 in and out: % of 20,000 tokens/s", share)
    yield Figure("  p99 gap between chunks, ms", result.chunk_gap_ms.p99)


def latency(settings: Settings) -> Iterator[Figure]:
    script = {"steps_per_s": 200}
    with closing(EngineTarget(ScriptedExecutor(**script), settings)) as engine:
        bare = run(engine, 1, 200, 128, 4).first_token_ms
    with deployed(settings, 1, PlainWire, **script) as deployment:
        alone = run(deployment.target, 1, 200, 128, 4).first_token_ms
        with closing(RemoteTarget(EnsembleWire(deployment.server.grpc_url), 1)) as client:
            with_client = run(client, 1, 200, 128, 4).first_token_ms
    assert bare and alone and with_client
    yield Figure("a lone first token, ms added by the path", alone.p50 - bare.p50, most=5)
    yield Figure("  and by the Python client, with its channel", with_client.p50 - alone.p50)


def growth(settings: Settings) -> Iterator[Figure]:
    small = {"streams": 50, "prompt": 1000, "reply": 200}

    def cost(streams: int, prompt: int, reply: int) -> tuple[float, float]:
        with deployed(settings, streams, steps_per_s=150) as deployment:
            run(deployment.target, 1, 1, 1, 1)
            cpu_s, peak_mb = deployment.cpu_s(), deployment.peak_mb()
            run(deployment.target, streams, streams, prompt, reply)
            return deployment.cpu_s() - cpu_s, deployment.peak_mb() - peak_mb

    base_s, base_mb = cost(**small)
    yield Figure("50 streams, 1,000 in, 200 out: CPU s", base_s)
    yield Figure("  MB more at the peak", base_mb)
    for name, size in small.items():
        cpu_s, more_mb = cost(**small | {name: 10 * size})
        yield Figure(f"  ten times the {name}: times the CPU", cpu_s / base_s, most=LINEAR)
        yield Figure("    times the memory", more_mb / base_mb, most=LINEAR)


def footprint(settings: Settings) -> Iterator[Figure]:
    with deployed(settings, 128) as deployment:
        run(deployment.target, 128, 512, 2000, 128)
        for stage in STAGES:
            resident_mb = deployment.server.stub(stage).memory_info().rss / MB
            yield Figure(f"{stage}: resident MB", resident_mb, most=400)
        time.sleep(3)
        cpu_s, idle_s = deployment.cpu_s(), 10
        time.sleep(idle_s)
        yield Figure("idle: % of a core", 100 * (deployment.cpu_s() - cpu_s) / idle_s, most=5)


PARTS: dict[str, Callable[[Settings], Iterator[Figure]]] = {
    part.__name__: part for part in (rate, plain, waves, burst, latency, growth, footprint)
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL, help="hub name or folder")
    args = parser.parse_args()
    settings = Settings(model=args.tokenizer, max_seq_len=1 << 17)
    print(common.describe_machine())
    missed = False
    for name in args.parts:
        for figure in PARTS[name](settings):
            print(figure, flush=True)
            missed |= figure.missed
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
