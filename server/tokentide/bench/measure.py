"""Warms a target up and measures it."""

from typing import Protocol

import numpy as np
from msgspec.structs import replace

from tokentide.bench.measurement import Measurement, Run, summarize
from tokentide.bench.workload import Job, Load, Plan, Workload
from tokentide.errors import SetupError

WARMUP_REQUESTS = 4
_WARMUP_TOKENS = 8


class Target(Protocol):
    name: str
    description: str
    """What is served, as far as the target tells."""

    def run(self, plan: Plan) -> Run:
        """One record for each job, failed ones included."""

    def close(self) -> None: ...


def measure(
    target: Target,
    workload: Workload,
    load: Load,
    rng: np.random.Generator,
    warmup: int = WARMUP_REQUESTS,
) -> Measurement:
    """Raises `SetupError` if the target answers none of the `warmup` short requests."""
    if warmup:
        # Never a file's prompts as they are: the measured requests would find them cached.
        distinct = replace(workload, allow_reuse=False)
        plan = distinct.plan(Load(concurrency=load.concurrency or warmup, requests=warmup), rng)
        short = [Job(job.prompt, min(job.max_tokens, _WARMUP_TOKENS)) for job in plan.jobs]
        records = target.run(replace(plan, jobs=short)).records
        if all(record.error for record in records):
            raise SetupError(f"the {target.name} failed every warm-up request: {records[0].error}")
    return summarize(target.name, workload, load, target.run(workload.plan(load, rng)))
