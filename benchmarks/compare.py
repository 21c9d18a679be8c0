"""Measure the floor, transformers' generate, the bare engine, the ensemble and the gateway.

    python -m benchmarks.compare gpu      Llama-3.1-8B's shape with random weights
    python -m benchmarks.compare cpu      SmolLM2-135M
    python -m benchmarks.compare gpu --parts engine,ensemble --workloads single,512/64@256x512

A workload is a name, or IN/OUT@STREAMS[xREQUESTS][+sampled]. Workloads given by --workloads run
on every chosen part; otherwise each runs where a target needs it. Each part is loaded once.
"""

import argparse
import multiprocessing
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from tests.support.server import running_server
from tokentide.bench import report
from tokentide.bench.engine import EngineTarget
from tokentide.bench.ensemble import EnsembleWire
from tokentide.bench.gateway import GatewayWire
from tokentide.bench.measure import Target, measure
from tokentide.bench.measurement import Measurement
from tokentide.bench.remote import RemoteTarget, default_processes
from tokentide.bench.workload import Load, Workload
from tokentide.executors.factory import start_executor
from tokentide.request import Sampling
from tokentide.settings import DEFAULT_MODEL, Settings

PARTS = ("floor", "generate", "engine", "ensemble", "gateway")
SUITES = {
    "gpu": {
        "single": ("128/128@1x4", PARTS),
        "saturated": ("128/128@1024x2048", ("floor", "generate", "engine", "ensemble")),
        "sampled": ("128/128@1024x2048+sampled", ("ensemble",)),
        "streams": ("128/128@128x256", ("ensemble", "gateway")),
        "long-prompt": ("2048/128@192", ("floor", "ensemble")),
        "long": ("1000/1000@256", ("floor", "ensemble")),
    },
    "cpu": {"single": ("64/64@1x2", PARTS), "batch": ("64/64@16", PARTS)},
}
RATIOS = [
    ("engine", "floor"),
    ("ensemble", "floor"),
    ("ensemble", "generate"),
    ("ensemble", "engine"),
    ("gateway", "ensemble"),
]
SAMPLED = Sampling(temperature=0.8, top_p=0.95)
_SPEC = re.compile(r"([1-9]\d*)/([1-9]\d*)@([1-9]\d*)(?:x([1-9]\d*))?(\+sampled)?")


@dataclass
class Case:
    spec: str
    workload: Workload
    load: Load
    parts: Sequence[str]
    results: dict[str, Measurement] = field(default_factory=dict)


def parse_case(spec: str, parts: Sequence[str], timeout_s: float) -> Case:
    if not (match := _SPEC.fullmatch(spec)):
        raise ValueError(f"workload {spec!r} is no name, nor IN/OUT@STREAMS[xREQUESTS][+sampled]")
    prompt, reply, streams, requests, sampled = match.groups()
    workload = Workload(
        input_tokens=int(prompt),
        output_tokens=int(reply),
        sampling=SAMPLED if sampled else Sampling(),
        timeout_s=timeout_s,
    )
    load = Load(concurrency=int(streams), requests=max(int(requests or 0), int(streams)))
    return Case(spec, workload, load, parts)


@cache
def _load_baseline(part: str, model: str, dummy: bool) -> Any:
    from benchmarks.baselines import Floor, Generate

    return Floor(model) if part == "floor" else Generate(model, dummy=dummy)


def _measure_baseline(part: str, settings: Settings, workload: Workload, load: Load) -> Any:
    baseline = _load_baseline(part, settings.model, settings.load_format == "dummy")
    return baseline.measure(workload, load)


class Comparison:
    def __init__(self, settings: Settings, cases: list[Case], out: Path, processes: int) -> None:
        self.failures: list[str] = []
        self._settings = settings
        self._cases = cases
        self._out = out
        self._processes = processes
        self._about = {
            "machine": common.describe_machine(),
            "model": Path(settings.model).name,
            "settings": common.changed_settings(settings),
            "failures": self.failures,
        }

    def run(self) -> None:
        print(f"{self._about['model']} on {self._about['machine']}\n\n{report.HEADER}", flush=True)
        for parts, run_parts in (
            (["floor"], partial(self._run_baseline, "floor")),
            (["generate"], partial(self._run_baseline, "generate")),
            (["engine"], self._run_engine),
            (["ensemble", "gateway"], self._run_server),
        ):
            if any(map(self._cases_for, parts)):
                common.progress(f"loading {parts[0]}")
                with common.surviving(parts[0], self.failures):
                    run_parts()
        common.progress("done")
        print(f"\n{report.HEADER}", *map(report.format_row, self._results()), "", sep="\n")
        print(*describe_ratios(self._cases), *(f"FAILED {f}" for f in self.failures), sep="\n")
        self._save()
        if results := self._results():
            title = f"{self._about['model']} on {self._about['machine']}"
            report.write_plot(self._out / "compare.png", results, title)

    def _cases_for(self, part: str) -> list[Case]:
        return [case for case in self._cases if part in case.parts]

    def _results(self) -> list[Measurement]:
        return [result for case in self._cases for result in case.results.values()]

    def _save(self) -> None:
        report.write_json(self._out / "compare.json", self._results(), self._about)

    def _run_baseline(self, part: str) -> None:
        # In a process of its own, whose end returns all GPU memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            job = partial(child.submit, _measure_baseline, part, self._settings)
            self._measure_all(part, lambda case: job(case.workload, case.load).result())

    def _run_engine(self) -> None:
        self._run_target(EngineTarget(start_executor(self._settings), self._settings))

    def _run_server(self) -> None:
        # Unless told, `running_server` gives the engine one thread, to suit tests.
        changed = {"cpu_threads": None} | common.changed_settings(self._settings)
        with running_server(self._settings.model, **changed) as server:
            try:
                for wire in (EnsembleWire(server.grpc_url), GatewayWire(server.api_url)):
                    if self._cases_for(wire.name):
                        with common.surviving(wire.name, self.failures):
                            self._run_target(RemoteTarget(wire, self._processes))
            finally:
                (self._out / "server.log").write_text(server.log())

    def _run_target(self, target: Target) -> None:
        common.progress(f"{target.name}: {target.description}")
        self._about[target.name] = target.description
        # Fresh prompts for each target: the gateway would find the ensemble's in the KV cache.
        rng = np.random.default_rng()
        with closing(target):
            self._measure_all(target.name, lambda c: measure(target, c.workload, c.load, rng))

    def _measure_all(self, part: str, measure_case: Callable[[Case], Measurement]) -> None:
        for case in self._cases_for(part):
            with common.surviving(f"{part}, {case.spec}", self.failures):
                result = case.results[part] = measure_case(case)
                print(report.format_row(result), flush=True)
                if result.failed:
                    self.failures.append(f"{part}, {case.spec}: {result.failed} requests")
                self._save()


def describe_ratios(cases: list[Case]) -> list[str]:
    by_spec = {case.spec: case.results for case in cases}
    lines = []
    for spec, results in by_spec.items():
        pairs = [(f"{a} / {b}", results.get(a), results.get(b)) for a, b in RATIOS]
        if spec.endswith("+sampled"):
            greedy = by_spec.get(spec.removesuffix("+sampled"), {})
            pairs += [(f"{p} sampled / greedy", results.get(p), greedy.get(p)) for p in PARTS[1:]]
        for name, ours, other in pairs:
            if ours and other and other.tokens_per_s:
                line = f"{spec:<26} {name:<26} {ours.tokens_per_s / other.tokens_per_s:7.1%}"
                if ours.first_token_ms and other.first_token_ms:
                    later_ms = ours.first_token_ms.p50 - other.first_token_ms.p50
                    line += f"   median first token {later_ms:+.1f} ms"
                lines.append(line)
    return lines


def choose_cases(args: argparse.Namespace) -> list[Case]:
    parts = args.parts.split(",")
    if unknown := set(parts) - set(PARTS):
        raise ValueError(f"--parts must be among {', '.join(PARTS)}, got {', '.join(unknown)}")
    suite = SUITES[args.suite]
    if args.workloads:
        specs = [suite[name][0] if name in suite else name for name in args.workloads.split(",")]
        return [parse_case(spec, parts, args.timeout) for spec in specs]
    return [
        parse_case(spec, [part for part in usual if part in parts], args.timeout)
        for spec, usual in suite.values()
    ]


def main() -> int:
    names = [f"{s} {n}: {spec}" for s, suite in SUITES.items() for n, (spec, _) in suite.items()]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="named workloads:\n  " + "\n  ".join(names),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--parts", default=",".join(PARTS), help="default: %(default)s")
    parser.add_argument("--workloads", help="default: all of the suite")
    parser.add_argument("--processes", type=int, help="that send (default: by streams and cores)")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one request")
    common.add_model_flags(parser, "compare")
    args = parser.parse_args()
    try:
        cases = choose_cases(args)
    except ValueError as error:
        parser.error(str(error))
    args.out.mkdir(parents=True, exist_ok=True)
    model = args.model or (DEFAULT_MODEL if args.suite == "cpu" else None)
    processes = args.processes or default_processes(max(c.load.concurrency or 1 for c in cases))
    with tempfile.TemporaryDirectory() as scratch:
        settings = common.model_settings(model, args.config, Path(scratch))
        comparison = Comparison(settings, cases, args.out, processes)
        comparison.run()
    return int(bool(comparison.failures))


if __name__ == "__main__":
    raise SystemExit(main())
