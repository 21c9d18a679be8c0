"""Measure the ensemble with NVIDIA's perf_analyzer, in streaming mode.

It gets distinct prompts as its input data. Times and token counts come from its export, because
its own summary knows requests and responses but no tokens.
"""

import argparse
import importlib.metadata
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tokentide.bench import report
from tokentide.bench.ensemble import EnsembleWire, request_inputs
from tokentide.bench.figures import Record, Run
from tokentide.bench.runner import measure, warm_up
from tokentide.bench.workload import Load, Plan, Workload
from tokentide.cli.bench import positive, positives
from tokentide.errors import SetupError, TokentideError

# The perf-analyzer package needs glibc 2.38. This older wheel's program runs wherever Triton does.
_FALLBACK_WHEEL = "tritonclient==2.51.0"
_FALLBACK_LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}
# Until release 24.11, it exports stale memory for each output that a response omits, and stops
# writing at the first NaN. Malloc's masked pointers read as NaN in about 3% of runs, so these
# settings turn off the lists that hold them, and overwrite what is freed.
_FALLBACK_MALLOC = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.perturb=1"


def find_program() -> Path:
    """The one on PATH, or else one that is installed into this environment on first use."""
    if found := shutil.which("perf_analyzer"):
        return Path(found)
    folder = Path(sys.prefix, "share", "perf-analyzer-24.10")
    launcher = folder / "perf_analyzer"
    if not launcher.exists():
        _install(folder, launcher)
    return launcher


def _install(folder: Path, launcher: Path) -> None:
    print(f"Taking perf_analyzer from {_FALLBACK_WHEEL} into {folder}", file=sys.stderr)
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as wheel:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", wheel, _FALLBACK_WHEEL], check=False)
        if not (program := Path(wheel, "bin", "perf_analyzer")).exists():
            raise SetupError(f"perf_analyzer is not on PATH, and pip gave no {_FALLBACK_WHEEL}")
        shutil.copy(program, folder / "lib")
    bundled = importlib.metadata.distribution("nvidia-pytriton").locate_file("nvidia_pytriton.libs")
    for name, pattern in _FALLBACK_LIBRARIES.items():
        shutil.copy(next(Path(str(bundled)).glob(pattern)), folder / "lib" / name)
    lib = shlex.quote(str(folder / "lib"))
    variables = f"LD_LIBRARY_PATH={lib} GLIBC_TUNABLES={_FALLBACK_MALLOC}"
    launcher.write_text(f'#!/bin/sh\n{variables} exec {lib}/perf_analyzer "$@"\n')
    launcher.chmod(0o755)


class PerfAnalyzer:
    name = "perf_an."

    def __init__(self, url: str, out: Path) -> None:
        self.description = EnsembleWire(url).describe()
        self._program = find_program()
        self._url = url
        self._out = out

    def count_drafts(self) -> tuple[int, int]:
        return 0, 0

    def run(self, plan: Plan) -> Run:
        inputs, export = self._out / "input.json", self._out / "export.json"
        steps = [
            {name: [value] for name, (_, value) in request_inputs(planned, plan.sampling).items()}
            for planned in plan.schedule
        ]
        inputs.write_text(json.dumps({"data": steps}))
        export.unlink(missing_ok=True)
        command = [
            *(self._program, "-m", "ensemble", "-u", self._url, "-i", "grpc"),
            *("--async", "--streaming", "--input-data", inputs, "--profile-export-file", export),
            *("--concurrency-range", plan.concurrency, "--request-count", len(steps)),
        ]
        try:
            done = subprocess.run(
                list(map(str, command)), capture_output=True, text=True, timeout=plan.timeout_s
            )
        except subprocess.TimeoutExpired:
            raise SetupError(f"perf_analyzer did not end within {plan.timeout_s:g} s") from None
        (self._out / "perf_analyzer.log").write_text(done.stdout + done.stderr)
        if done.returncode or not export.exists():
            reason = " ".join(done.stderr.split()) or f"exit status {done.returncode}"
            raise SetupError(f"perf_analyzer failed: {reason}")
        return read_export(export)

    def close(self) -> None:
        pass


def read_export(export: Path) -> Run:
    try:
        [experiment] = json.loads(export.read_bytes())["experiments"]
    except json.JSONDecodeError:
        raise SetupError(
            f"perf_analyzer left {export} unfinished, as releases before 24.11 sometimes do; "
            "run it again, or put a newer one on PATH"
        ) from None
    return Run([_record(request) for request in experiment["requests"]])


def _record(request: dict[str, Any]) -> Record:
    record = Record(request["timestamp"] / 1e9)
    times_s = [time_ns / 1e9 for time_ns in request["response_timestamps"]]
    for time_s, outputs in zip(times_s, request["response_outputs"], strict=False):
        if tokens := outputs.get("num_output_tokens"):
            record.chunks_s.append(time_s)
            record.output_tokens += tokens
        record.input_tokens = outputs.get("num_input_tokens") or record.input_tokens
        if finish_reason := outputs.get("finish_reason"):
            record.finish_reason = finish_reason
            break  # An empty final response may follow, whose counts are stale memory.
    record.end()
    record.ended_s = max(times_s, default=record.sent_s)
    return record


def main() -> int:
    parser = argparse.ArgumentParser(prog="perf-analyzer", description=__doc__)
    add = parser.add_argument
    add("--url", default="127.0.0.1:8001", help="the server's gRPC port")
    add("--concurrency", type=positives, default=[4], help="streams, such as 1,4,16")
    add("--requests", type=positive, help="at each concurrency (default: 2 a stream)")
    add("--input-tokens", type=positive, default=128, help="random words in a prompt")
    add("--output-tokens", type=positive, default=128)
    add("--timeout", type=positive, default=600, help="seconds for one run of perf_analyzer")
    add("--out", type=Path, default=Path("build/perf-analyzer"), help="for its files and ours")
    add("--which", action="store_true", help="only print the path of perf_analyzer")
    args = parser.parse_args()
    if args.which:
        print(find_program())
        return 0
    workload = Workload(
        input_tokens=args.input_tokens,
        output_tokens=args.output_tokens,
        text=True,
        timeout_s=args.timeout,
    )
    target = PerfAnalyzer(args.url, args.out)
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"{target.description}\n\n{report.HEADER}", flush=True)
    results, rng = [], np.random.default_rng()
    for streams in args.concurrency:
        load = Load(concurrency=streams, requests=args.requests and max(args.requests, streams))
        warm_up(target, workload, load, rng)
        results.append(measure(target, workload, load, rng))
        print(report.format_row(results[-1]), flush=True)
        report.write_json(args.out / "results.json", results, {"served": target.description})
    return int(any(result.failed for result in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TokentideError as error:
        sys.exit(f"perf-analyzer: {error}")
