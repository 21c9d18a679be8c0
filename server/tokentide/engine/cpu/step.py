"""A batch on the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokentide.engine.cpu import delta_net
from tokentide.engine.kernels import AttentionLayer, RecurrentLayer, Step
from tokentide.engine.kv_cache import KVCache
from tokentide.engine.scheduling.batch import Batch

Attend = Callable[[AttentionLayer, Batch, Tensor], Tensor]


class CpuStepLoader:
    def __init__(self, cache: KVCache, attend: Attend) -> None:
        self._cache = cache
        self._attend = attend

    def load(self, batch: Batch) -> Step:
        return _CpuStep(self._cache, self._attend, batch)


class _CpuStep:
    def __init__(self, cache: KVCache, attend: Attend, batch: Batch) -> None:
        self.token_ids = torch.from_numpy(batch.token_ids).long()
        self.positions = torch.from_numpy(batch.positions).long()
        self.slots = torch.from_numpy(batch.slots).long()
        self._cache = cache
        self._batch = batch
        self._attend = attend

    def move_back(self, counts: Tensor) -> None:
        self.positions[: len(counts)] -= counts
        for positions in (self._batch.positions, self._batch.rotary_rows):
            if positions is not None:
                positions[: len(counts)] -= counts.numpy()

    def narrow_to_outputs(self) -> None:
        pass

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        return self._attend(layer, self._batch, qkv)

    def recur(self, layer: RecurrentLayer, qkvz: Tensor, strengths: Tensor) -> Tensor:
        states = self._cache.states[layer.index]
        return delta_net.recur(layer, states, self._batch, qkvz, strengths)
