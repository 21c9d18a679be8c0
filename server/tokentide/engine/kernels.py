"""What a device must provide. `cpu/` and `cuda/` each do it with kernels of their own."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokentide.engine.kv_cache import KVCache
from tokentide.engine.matrices import Matrix
from tokentide.engine.scheduling.batch import Batch
from tokentide.engine.scheduling.layout import AttentionShape, RecurrentShape


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor
    """In float32."""
    eps: float


@dataclass(frozen=True)
class Gate:
    """Joins the two halves of a product: the activation of the first, times the second."""

    kind: Literal["silu", "gelu", "clamped"] = "silu"
    """`gelu` is the tanh form. `clamped` is gpt-oss's, which alone uses the numbers."""
    slope: float = 1.0
    limit: float = 0.0


@dataclass(slots=True)
class Operand:
    """A product's input, with a norm or a gate still to be applied, so the two can be fused."""

    values: Tensor
    norm: Norm | None = None
    gate: Gate | None = None
    applied: Tensor | None = None
    """The device's note of the result, for the next product that takes this input."""


class Linear(Protocol):
    """A matrix and its bias, in the format that the device keeps them in."""

    def multiply(self, x: Operand) -> Tensor: ...

    def gated(self, x: Operand, gate: Gate) -> Operand:
        """For a matrix that stacks a gate's rows on those of an up projection."""

    def add_to(self, residual: Tensor, x: Operand, gain: float = 1.0) -> None: ...


@dataclass(frozen=True)
class Routing:
    """Each row goes to its `count` best experts, weighted by a softmax of their logits."""

    count: int
    among_all: bool = False
    """The softmax covers all experts, so the chosen ones' weights add up to less than 1."""
    gains: Tensor | None = None
    """A further factor for each expert."""


@dataclass(frozen=True)
class ExpertWeights:
    """Each is [expert, ...]."""

    gate_up: Matrix
    down: Matrix
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class Experts(Protocol):
    def add_to(self, residual: Tensor, x: Operand, logits: Tensor, gain: float = 1.0) -> None:
        """`logits` are the router's, [row, expert]."""


@dataclass(frozen=True)
class Rotary:
    table: Tensor
    """[position, 2 * pairs] in float32: the cosines, then the sines."""
    distance: int
    """A head's value i turns with its value i + distance. Those in no pair stay as they are."""
    query_gains: Tensor | None = None
    """[position]: a factor on queries."""


@dataclass(frozen=True)
class AttentionLayer:
    """Its projection's row holds every head's query, then the keys, then the values."""

    index: int
    """Among the cache's attention layers."""
    shape: AttentionShape
    scale: float
    rotary: Rotary | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    cap: float = 0.0
    """Scores are squeezed into this range by a tanh."""
    sinks: Tensor | None = None
    """For each head, a score that takes part in the softmax but has no value."""
    holds: Literal["qkv", "qk", "q"] = "qkv"
    """With `qk`, the keys serve as values too. With `q`, an earlier layer has cached both."""
    gated: bool = False
    """Each query is followed by a gate, whose sigmoid multiplies the head's output."""
    cache_scales: Tensor | None = None
    """[keys then values, KV head]: an FP8 cache holds them divided by these. Default: 1."""


@dataclass(frozen=True)
class RecurrentLayer:
    """Gated DeltaNet. Tensors are in float32."""

    index: int
    """Among the cache's recurrent layers."""
    shape: RecurrentShape
    channels: Tensor
    """[head, channel]: where each head's query, key and value lie in the projection's row."""
    conv: Tensor
    """[tap, head, channel], the oldest tap first."""
    decay_rates: Tensor
    decay_bias: Tensor
    norm: Norm


@dataclass(frozen=True)
class DrawOptions:
    """One entry per row of logits."""

    filters: NDArray[np.float32]
    """[row, 4]: 1 / temperature (0 is greedy), top_k (0 is off), top_p, min_p."""
    keys: NDArray[np.int64]
    """The row's random numbers depend on this alone, so not on the rest of the batch."""


NO_TOKEN = -1
"""Drawn for a row in which every token is ruled out."""


class Step(Protocol):
    """A batch on the device, with its view of the cache."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor

    def move_back(self, counts: Tensor) -> None:
        """Lower each decode row's position by its count, before the first layer runs."""

    def narrow_to_outputs(self) -> None:
        """From now on, `attend` need only give right results for the batch's `output_rows`."""

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Norm and rotate `qkv` in place, cache its keys and values, and attend causally.

        The result is [row, heads * head_dim].
        """

    def recur(self, layer: RecurrentLayer, qkvz: Tensor, strengths: Tensor) -> Tensor:
        """Run each sequence's rows through its state. The result is [row, heads * value_dim].

        `qkvz` ends with each head's output gate. `strengths` has each head's logit of how much to
        write, then each head's logit of how much to forget.
        """


class StepLoader(Protocol):
    def load(self, batch: Batch) -> Step: ...


class Kernels(Protocol):
    device: torch.device
    dtype: torch.dtype
    tokens_per_block: int

    def step_loader(self, cache: KVCache) -> StepLoader: ...

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """`weight` is on the device. A plain one may be in any type of floats."""

    def experts(self, weights: ExpertWeights, gate: Gate, routing: Routing) -> Experts: ...

    def add_normed(
        self, residual: Tensor, x: Tensor, norm: Norm, gain: Tensor | None = None
    ) -> None:
        """Add the norm of `x`, then multiply the sum by `gain`."""

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """In those rows, set the logits of tokens that are not allowed to minus infinity.

        `allowed` is [len(rows), word] in int32, with one bit a token, lowest first.
        """

    def draw(self, logits: Tensor, options: DrawOptions | None) -> Tensor:
        """One int32 token per row; greedy without options.

        Sampling adds Gumbel noise and takes the greatest. Unlike a search in the cumulative
        distribution, that rarely changes its answer when rounding nudges the logits.
        """
