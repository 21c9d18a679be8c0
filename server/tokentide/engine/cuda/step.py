"""A batch on the GPU."""

from torch import Tensor

from tokentide.engine.cuda import delta_net
from tokentide.engine.cuda.attention import CudaAttention
from tokentide.engine.cuda.work import ITEM_FIELDS, Capacity, Work
from tokentide.engine.kernels import AttentionLayer, RecurrentLayer
from tokentide.engine.kv_cache import KVCache
from tokentide.engine.scheduling.batch import Batch
from tokentide.engine.staging import upload


class CudaStepLoader:
    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.attention = CudaAttention(cache)

    def divide(self, batch: Batch) -> Work:
        return Work(batch, self.cache.layout.tokens_per_block, self.attention.item_tokens)

    def load(self, batch: Batch) -> "CudaStep":
        work = self.divide(batch)
        packed = upload(work.pack(work.size), self.cache.memory.device)
        return CudaStep(self, packed, work.size, work)


class CudaStep:
    def __init__(
        self, loader: CudaStepLoader, packed: Tensor, capacity: Capacity, work: Work | None = None
    ) -> None:
        """A step that is recorded has no `work`, since it will serve many batches."""
        self._loader = loader
        self._work = work
        self._far_runs = work.far_runs if work else []
        *by_row, self._decodes, self._prefills = packed.split(capacity.sections())
        self._attending = self._prefills
        self.slots, self.token_ids, self.positions, self._rotary_rows = (
            part[: capacity.rows] for part in by_row
        )

    def move_back(self, counts: Tensor) -> None:
        self.positions[: len(counts)].sub_(counts)
        self._rotary_rows[: len(counts)].sub_(counts)
        # The kernel divides a context into an item's parts by itself. Empty items name row 0.
        rows, _, positions, *_ = self._decodes.view(-1, ITEM_FIELDS).unbind(1)
        positions.sub_(counts[rows])

    def narrow_to_outputs(self) -> None:
        if self._work and (items := self._work.prefills_of_outputs()) is not None:
            self._attending, self._far_runs = upload(items.ravel(), self.slots.device), []

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        attention = self._loader.attention
        attention.rotate_and_cache(layer, qkv, self.slots, self.positions, self._rotary_rows)
        return attention.attend(layer, qkv, self._decodes, self._attending, self._far_runs)

    def recur(self, layer: RecurrentLayer, qkvz: Tensor, strengths: Tensor) -> Tensor:
        states = self._loader.cache.states[layer.index]
        return delta_net.recur(layer, states, qkvz, strengths, self._decodes, self._prefills)
