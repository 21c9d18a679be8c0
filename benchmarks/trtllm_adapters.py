"""Measure the TensorRT-LLM adapters alone, on the test double with a model that costs nothing.

    python -m benchmarks.trtllm_adapters

This says nothing about TensorRT-LLM's own speed. The double shares the worker's process, so its
cost counts against the adapter. The exit status is 1 if a target is missed.
"""

import argparse
import time

import psutil

from tests.trtllm.rig import FLAVOURS, running
from tokentide.executors.protocol import Executor
from tokentide.request import Request

LEAST_TOKENS_PER_S = 50_000
MOST_IDLE_CPU = 0.02
IDLE_S = 5.0


def deliver(executor: Executor, streams: int, tokens_each: int) -> int:
    """Run the streams to their end, and count the tokens that came through the protocol."""
    request = Request(prompt_ids=(5,) * 32, max_tokens=tokens_each, end_ids=(2,))
    for _ in range(streams):
        executor.submit(request)
    tokens = 0
    while streams:
        for response in executor.await_responses():
            if response.error:
                raise response.error
            tokens += len(response.token_ids)
            streams -= response.final
    return tokens


def measure(flavour: str, streams: int, tokens_each: int) -> bool:
    play = {"free_model": True, "kv_blocks": 1 << 20}
    with running(
        flavour, play=play, build={"max_batch_size": streams}, max_batch_size=streams
    ) as rig:
        processes = [psutil.Process(), psutil.Process(rig.double.calls("process")[0]["pid"])]

        def cpu_s() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        deliver(rig.executor, streams, 10)
        started_s, started_cpu_s = time.perf_counter(), cpu_s()
        tokens = deliver(rig.executor, streams, tokens_each)
        rate, busy_cpu_s = tokens / (time.perf_counter() - started_s), cpu_s() - started_cpu_s
        time.sleep(1)
        started_cpu_s = cpu_s()
        time.sleep(IDLE_S)
        idle = (cpu_s() - started_cpu_s) / IDLE_S
    met = rate >= LEAST_TOKENS_PER_S and idle <= MOST_IDLE_CPU
    figures = f"{rate:>10,.0f}{busy_cpu_s / tokens * 1e6:>16.1f}{idle:>12.1%}"
    print(f"{flavour:<18}{figures}{'' if met else '  MISSED'}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--streams", type=int, default=256, help="default: 256")
    parser.add_argument("--tokens", type=int, default=1000, help="of each stream; default: 1000")
    args = parser.parse_args()
    print(f"Targets: {LEAST_TOKENS_PER_S:,} tokens/s, and {MOST_IDLE_CPU:.0%} of a core when idle")
    print(f"{'On the double':<18}{'tokens/s':>10}{'CPU us a token':>16}{'idle CPU':>12}")
    met = [measure(flavour, args.streams, args.tokens) for flavour in FLAVOURS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
