"""Sends mixed requests to a real server: cancels, bad input and overload, while its processes die.

Every request must end exactly once, every completed greedy reply must equal transformers', all KV
blocks must return, and memory must grow by under 5% over the second half. The model is tiny and
random, so that the serving path does most of the work.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter

import psutil

from tests.ops.harm import Footprint
from tests.ops.soak_traffic import MAX_SEQ_LEN, FailedError, Traffic, WrongError, make_cases
from tests.support.models import tiny_model
from tests.support.server import running_server

MAX_INFLIGHT = 24
MEMORY_GROWTH_LIMIT = 0.05
RECOVERY_TIMEOUT_S = 300
SETTLE_TIMEOUT_S = 60
# Requests go in rounds of this many. Every fifth round has four times more clients than slots.
ROUND = 100
VICTIMS = {
    "engine": lambda server: server.engines()[0],
    "preprocessing": lambda server: server.stub("preprocessing"),
    "tensorrt_llm": lambda server: server.stub("tensorrt_llm"),
    "postprocessing": lambda server: server.stub("postprocessing"),
    "triton": lambda server: server.triton(),
    "gateway": lambda server: server.gateway(),
}


class Soak:
    def __init__(self, server, traffic):
        self._server, self._traffic = server, traffic
        self._in_outage = False
        self.outcomes = Counter()
        self.problems = []

    async def run(self, requests, victims):
        rounds = requests // ROUND
        # A new process has its memory back, so kills come early and leave the second half alone.
        kills = {i * max(1, rounds // 4 // len(victims)): v for i, v in enumerate(victims)}
        for number in range(rounds):
            if number == rounds // 2:
                halfway = await self._audit("halfway")
            # Both audits follow a burst, so that they see memory at its high mark.
            burst = number % 5 == 4 or number + 1 in (rounds // 2, rounds)
            clients = 4 * MAX_INFLIGHT if burst else MAX_INFLIGHT // 2
            await self._round(clients, kills.get(number))
            if (number + 1) % 20 == 0:
                print(f"{(number + 1) * ROUND} sent", flush=True)
        self._compare_memory(halfway, await self._audit("at the end"))

    async def _round(self, clients, victim):
        turns = iter(range(ROUND))
        killed_at = None

        async def client():
            nonlocal killed_at
            for turn in turns:
                if victim and turn == ROUND // 2:
                    self._in_outage, killed_at = True, time.monotonic()
                    VICTIMS[victim](self._server).kill()
                await self._send()

        restarts = self._recoveries()
        await asyncio.gather(*(client() for _ in range(clients)))
        if victim:
            ended_s = time.monotonic() - killed_at
            deadline = killed_at + RECOVERY_TIMEOUT_S
            while self._recoveries() == restarts or not await self._traffic.is_serving():
                if time.monotonic() > deadline:
                    raise WrongError(f"no recovery after {victim} was killed")
                await asyncio.sleep(0.2)
            self._in_outage = False
            print(
                f"Killed {victim}: all requests had ended after {ended_s:.1f} s; "
                f"serving again after {time.monotonic() - killed_at:.0f} s",
                flush=True,
            )

    def _recoveries(self):
        return self._server.log().count("serves again")

    async def _send(self):
        kind, case = self._traffic.choose()
        try:
            await kind(case)
            self.outcomes[kind.__name__] += 1
        except (FailedError, WrongError) as error:
            failed = isinstance(error, FailedError)
            if failed and error.code == "overloaded":
                self.outcomes["refused as overload"] += 1
            elif failed and self._in_outage:
                self.outcomes["failed by a kill"] += 1
            else:
                self.outcomes["wrong"] += 1
                self.problems.append(f"{kind.__name__}: {error}")

    async def _audit(self, when):
        """With no traffic, nothing may stay held. Returns each process's resident bytes."""
        deadline = time.monotonic() + SETTLE_TIMEOUT_S
        while True:
            status = await self._traffic.status()
            stats = status["stats"]
            used_blocks = stats["max_kv_blocks"] - stats["free_kv_blocks"]
            held = status["inflight"] or stats["active_requests"] or used_blocks
            if not held or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.1)
        line = (
            f"Idle {when}: {status['inflight']} slots taken, {stats['active_requests']} requests, "
            f"{stats['free_kv_blocks']} of {stats['max_kv_blocks']} KV blocks free"
        )
        print(line, flush=True)
        if held or not stats["max_kv_blocks"]:
            self.problems.append(line)
        processes = [psutil.Process(self._server.process.pid), *self._server.descendants()]
        return {process: process.memory_info().rss for process in processes}

    def _compare_memory(self, before, after):
        if before.keys() != after.keys():
            self.problems.append("a process was replaced in the second half, when none was killed")
            return
        for name, find in VICTIMS.items():
            process = find(self._server)
            print(f"  {name:15} {before[process] / 1e6:7.1f} -> {after[process] / 1e6:7.1f} MB")
        start, end = sum(before.values()), sum(after.values())
        line = (
            f"Memory, second half: {start / 1e6:.0f} -> {end / 1e6:.0f} MB ({end / start - 1:+.1%})"
        )
        print(line)
        if end >= start * (1 + MEMORY_GROWTH_LIMIT):
            self.problems.append(line)


def soak(requests, victims, seed=0):
    """Returns the count of each outcome, and the problems found."""
    model, rng = tiny_model(), random.Random(seed)
    cases = make_cases(model, rng, count=min(requests // 50, 64))

    async def drive(server):
        traffic = Traffic(server, cases, rng)
        run = Soak(server, traffic)
        try:
            await run.run(requests, victims)
        finally:
            await traffic.close()
        return run.outcomes, run.problems

    with running_server(
        model,
        max_inflight=MAX_INFLIGHT,
        max_seq_len=MAX_SEQ_LEN,
        # Too small for all that is admitted, so that requests wait for blocks.
        kv_cache_tokens=2 * MAX_SEQ_LEN,
        scheduler_policy="max_utilization",
        max_restarts=2 * len(victims),
    ) as server:
        outcomes, problems = asyncio.run(drive(server))
        restarts = [line for line in server.log().splitlines() if "; restarting it" in line]
        if len(restarts) != len(victims):
            problems.insert(0, "\n".join([f"{len(victims)} kills, but these restarts:", *restarts]))
        footprint = Footprint(server)
        server.process.terminate()
        if (status := server.process.wait(RECOVERY_TIMEOUT_S)) or footprint.left():
            problems.append(f"serve exited with status {status}, and left {footprint.left()}")
    return outcomes, problems


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000, help="default: 20000")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    least = 2 * ROUND * (len(VICTIMS) + 1)
    if args.requests < least or args.requests % ROUND:
        parser.error(f"--requests must be a multiple of {ROUND}, and at least {least}")
    outcomes, problems = soak(args.requests, list(VICTIMS), args.seed)
    for outcome, count in outcomes.most_common():
        print(f"{count:7} {outcome}")
    print(*problems[:20], f"{outcomes.total()} requests, {len(problems)} problems", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
