"""Updates that a recurrent matrix has not been given yet. `G` is the layer's `Geometry`.

A decode's time goes to reading and writing its matrix, though all that it does to it is a decay
and one outer product. So most decodes only note those. After a head's last inputs lie the notes'
keys, then their changes, then the logarithms of their decays. A note of zeros does nothing.
"""

import triton
import triton.language as tl

from tokentide.engine.scheduling.layout import DEFERRED_UPDATES

_NOTES = tl.constexpr(DEFERRED_UPDATES)


@triton.jit
def is_due(position: tl.tensor) -> tl.tensor:
    """Whether this token writes the matrix. The first must, since a block may hold anything."""
    return position % (_NOTES + 1) == 0


@triton.jit
def _count(position: tl.tensor) -> tl.tensor:
    """Of the notes that this token finds."""
    return tl.maximum(position - 1, 0) % (_NOTES + 1)


@triton.jit
def _places(tail: tl.tensor, index: tl.tensor, G: tl.constexpr) -> tl.tensor:
    keys = tail + (G.taps - 1) * G.channels
    changes = keys + _NOTES * G.key_dim
    log_decays = changes + _NOTES * G.value_dim
    return keys + index * G.key_dim, changes + index * G.value_dim, log_decays + index


@triton.jit
def catch_up(
    matrix: tl.tensor, tail: tl.tensor, position: tl.tensor, columns: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """These columns of the matrix, as the token before `position` left them."""
    dims, count = tl.arange(0, G.key_block), _count(position)
    since = 0.0
    updates = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(_NOTES - 1, -1, -1):
        keys, changes, log_decay = _places(tail, index, G)
        key = tl.load(keys + dims, dims < tl.where(index < count, G.key_dim, 0), other=0)
        change = tl.load(changes + columns, columns < tl.where(index < count, G.value_dim, 0), 0)
        updates += ((key, change * tl.exp(since)),)
        since += tl.load(log_decay, index < count, other=0)
    matrix *= tl.exp(since)
    for index in tl.static_range(_NOTES):
        matrix += updates[index][0][:, None] * updates[index][1][None, :]
    return matrix


@triton.jit
def note(
    tail: tl.tensor,
    position: tl.tensor,
    log_decay: tl.tensor,
    key: tl.tensor,
    change: tl.tensor,
    columns: tl.tensor,
    G: tl.constexpr,
) -> None:
    """The programs of other columns write the same key and decay, and read only earlier notes."""
    dims = tl.arange(0, G.key_block)
    keys, changes, decay = _places(tail, _count(position), G)
    tl.store(keys + dims, key, dims < G.key_dim)
    tl.store(changes + columns, change, columns < G.value_dim)
    tl.store(decay, log_decay)


@triton.jit
def clear(tail: tl.tensor, G: tl.constexpr) -> None:
    """For a matrix that was written out of turn."""
    SIZE: tl.constexpr = _NOTES * (G.key_dim + G.value_dim + 1)
    for start in tl.static_range(0, SIZE, 256):
        values = start + tl.arange(0, 256)
        tl.store(_places(tail, 0, G)[0] + values, 0, values < SIZE)
