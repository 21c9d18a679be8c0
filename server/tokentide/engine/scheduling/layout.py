"""Where each layer's keys, values and recurrent state lie in the blocks of one shared pool.

Layers that keep the same window of tokens form groups, each of about one block's worth for every
`tokens_per_block` tokens. Each group has its own block table, so a sliding group can give blocks
back while a full one keeps its own. Recurrent state takes a fixed number of the same blocks. So no
memory is set aside for one kind of layer.

The memory is [plane, block, byte], and no layer's part of a block straddles two planes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

DEFERRED_UPDATES = 3
"""A GPU notes so many tokens' updates beside a recurrent matrix, and writes it with the next."""
_STATE_VALUE_BYTES = 4
_ALIGNMENT = 16
# Fewer groups are less work for the host, so some unused room in their blocks is accepted.
_MOST_PADDING = 1.125


@dataclass(frozen=True)
class AttentionShape:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int = 0
    """How many tokens a token sees, itself included. 0 is all before it."""


@dataclass(frozen=True)
class RecurrentShape:
    """A Gated DeltaNet layer. Each value head keeps a matrix, and its last few inputs."""

    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def head_channels(self) -> int:
        """A head's query, key and value."""
        return 2 * self.key_dim + self.value_dim

    @property
    def matrix_values(self) -> int:
        return self.key_dim * self.value_dim

    @property
    def tail_values(self) -> int:
        """Of a head's last inputs."""
        return (self.conv_width - 1) * self.head_channels

    @property
    def state_values(self) -> tuple[int, int]:
        """Of a head's matrix, and of its last inputs with the deferred updates after them."""
        deferred = DEFERRED_UPDATES * (self.key_dim + self.value_dim + 1)
        return self.matrix_values, self.tail_values + deferred


class Place(NamedTuple):
    block: int
    """For keys and values, the group. For state, which of the sequence's state blocks."""
    plane: int
    offset: int


class CacheLayout:
    def __init__(
        self,
        attention: Sequence[AttentionShape],
        recurrent: Sequence[RecurrentShape] = (),
        *,
        tokens_per_block: int,
        value_bytes: int,
        max_seq_len: int,
    ) -> None:
        self.attention = list(attention)
        self.recurrent = list(recurrent)
        self.tokens_per_block = tokens_per_block
        self.value_bytes = value_bytes
        """1 is FP8."""
        self.page_bytes = [
            2 * tokens_per_block * shape.num_kv_heads * shape.head_dim * value_bytes
            for shape in attention
        ]
        """A page is one layer's part of a block."""
        state_bytes = [
            _round_up(shape.state_values[part] * _STATE_VALUE_BYTES, _ALIGNMENT)
            for part in range(2)
            for shape in recurrent
            for _ in range(shape.num_heads)
        ]
        self.plane_bytes = _round_up(max(state_bytes, default=1), math.lcm(*self.page_bytes))

        layers_by_window: dict[int, list[int]] = {}
        for index, shape in enumerate(attention):
            window = shape.window if shape.window < max_seq_len else 0
            layers_by_window.setdefault(window, []).append(index)
        packings = [
            self._pack([self.page_bytes[index] for index in layers])
            for layers in layers_by_window.values()
        ]
        self.num_planes = _choose_planes([packing[-1][0] + 1 for packing in packings])

        self.windows: list[int] = []
        """Of each group."""
        places: dict[int, Place] = {}
        for (window, layers), packing in zip(layers_by_window.items(), packings, strict=True):
            in_groups = self._in_blocks(packing, len(self.windows))
            places |= dict(zip(layers, in_groups, strict=True))
            self.windows += [window] * (in_groups[-1].block + 1 - len(self.windows))
        self.pages = [places[index] for index in range(len(attention))]
        self.states = self._in_blocks(self._pack(state_bytes), 0)
        """The matrix of each head of each layer, then in the same order their last inputs."""
        self.state_blocks = self.states[-1].block + 1 if self.states else 0

    @property
    def block_bytes(self) -> int:
        return self.num_planes * self.plane_bytes

    def count_blocks(self, num_tokens: int) -> int:
        """Of one group."""
        return -(-num_tokens // self.tokens_per_block)

    def first_visible(self, group: int, position: int) -> int:
        """The first of the group's blocks that the token at this position attends to."""
        window = self.windows[group]
        return max(position - window + 1, 0) // self.tokens_per_block if window else 0

    def most_window_blocks(self, window: int, step_tokens: int) -> int:
        """The most that a sliding group holds in a step of so many tokens."""
        return self.count_blocks(window - 1 + step_tokens) + 1

    def most_blocks(self, num_tokens: int, step_tokens: int) -> int:
        """The most that one sequence of this length ever holds."""
        whole = self.count_blocks(num_tokens)
        return self.state_blocks + sum(
            min(whole, self.most_window_blocks(window, step_tokens)) if window else whole
            for window in self.windows
        )

    def _pack(self, sizes: list[int]) -> list[tuple[int, int]]:
        """For each piece, a plane's number and an offset that is a multiple of its size."""
        packing, plane, used = [], 0, 0
        for size in sizes:
            used = _round_up(used, size)
            if used + size > self.plane_bytes:
                plane, used = plane + 1, 0
            packing.append((plane, used))
            used += size
        return packing

    def _in_blocks(self, packing: list[tuple[int, int]], first: int) -> list[Place]:
        planes = self.num_planes
        return [Place(first + plane // planes, plane % planes, at) for plane, at in packing]


def _choose_planes(needs: list[int]) -> int:
    return next(
        planes
        for planes in range(min(needs), 0, -1)
        if sum(_round_up(need, planes) for need in needs) <= _MOST_PADDING * sum(needs)
    )


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
