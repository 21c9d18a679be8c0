"""Forward passes recorded as CUDA graphs, for steps too short to hide their launches."""

from bisect import bisect_left
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokentide.engine.cuda.lora import CudaDeltas, list_tiles
from tokentide.engine.cuda.step import CudaStep, CudaStepLoader
from tokentide.engine.cuda.work import TARGET_PARTS, Capacity, Work
from tokentide.engine.runner import Runner
from tokentide.engine.scheduling.batch import Batch, Ints, flatten
from tokentide.engine.scheduling.plan import Plan
from tokentide.engine.staging import stage

_ROWS = [1, 2, 4, 8, *range(16, 256, 16), *range(256, 512, 32), *range(512, 1024, 64)]
# So many decodes keep the host busy for half of a step, which leaves it no time for launches.
_ROWS += range(1024, 2049, 128)
# A prompt's last tile is seldom full, so a step with many prompts needs more tiles.
_SPARE_PREFILL_ITEMS = 16


class _Recording(NamedTuple):
    capacity: Capacity
    inputs: Tensor
    step: CudaStep
    graph: torch.cuda.CUDAGraph
    hidden: Tensor


class CudaGraphs:
    """For each size, one graph that only decodes and one that also prefills.

    With adapters, each has a twin that applies them. So a step that has none pays nothing.
    """

    sizes = _ROWS

    def __init__(self, runner: Runner, max_decodes: int, max_num_tokens: int) -> None:
        assert isinstance(runner.loader, CudaStepLoader)
        self._loader = runner.loader
        self._carry = runner.carry
        self._adapters = runner.adapters
        self._recordings: dict[tuple[int, bool, bool], _Recording] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # Largest first, so that the others fit in the memory which it leaves in the pool.
            for index, rows in reversed(list(enumerate(_ROWS))):
                smallest_batch = _ROWS[index - 1] + 1 if index else 1
                decode_items = min(rows, max_decodes) + TARGET_PARTS
                tiles = rows // self._loader.attention.item_tokens + _SPARE_PREFILL_ITEMS
                for adapted in (False, True) if runner.adapters else (False,):
                    if 1 < smallest_batch <= max_num_tokens:
                        self._record(runner, Capacity(rows, decode_items, tiles), adapted, pool)
                    if smallest_batch <= max_decodes:
                        self._record(runner, Capacity(rows, decode_items, 0), adapted, pool)
        torch.cuda.synchronize()

    def replay(self, batch: Batch, places: Ints | None = None) -> Tensor | None:
        if batch.num_rows > _ROWS[-1]:
            return None
        rows = _ROWS[bisect_left(_ROWS, batch.num_rows)]
        recording = self._recordings.get((rows, bool(batch.spans), places is not None))
        work = self._loader.divide(batch)
        if recording is None or work.size.prefill_items > recording.capacity.prefill_items:
            return None
        packed = stage(self._pack(work, recording.capacity, places), recording.inputs.device)
        recording.inputs.copy_(packed, non_blocking=True)
        self._carry.rewind(recording.step, batch)
        recording.graph.replay()
        return recording.hidden

    def _pack(self, work: Work, capacity: Capacity, places: Ints | None) -> Ints:
        packed = work.pack(capacity)
        if places is None or self._adapters is None:
            return packed
        return np.concatenate([packed, list_tiles(self._adapters, places, capacity.rows).ravel()])

    def _record(
        self, runner: Runner, capacity: Capacity, adapted: bool, pool: tuple[int, int]
    ) -> None:
        no_rows = np.zeros(0, np.int32) if adapted else None
        padding = self._pack(self._loader.divide(flatten(Plan())), capacity, no_rows)
        inputs = torch.from_numpy(padding).to(self._loader.cache.memory.device)
        step_size = sum(capacity.sections())
        step = CudaStep(self._loader, inputs[:step_size], capacity)
        run = partial(runner.run, step)
        if adapted and runner.adapters:
            deltas = CudaDeltas(runner.adapters, inputs[step_size:], capacity.rows)
            run = partial(runner.run_adapted, step, deltas)
        run()  # Kernels compile, and cuBLAS picks its own, outside the recording.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        hidden = run()
        graph.capture_end()
        graph.replay()  # The first replay uploads the graph, which takes milliseconds.
        key = (capacity.rows, bool(capacity.prefill_items), adapted)
        self._recordings[key] = _Recording(capacity, inputs, step, graph, hidden)
