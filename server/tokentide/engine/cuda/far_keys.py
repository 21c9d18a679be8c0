"""Attention to the far keys of a very long prompt, by cuDNN.

On Hopper it is 1.4 times as fast as our kernel. But it cannot read pages, and it plans anew for
each shape. So it gets copies, in a few fixed sizes, and our kernel does any keys left over.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tokentide.engine.cuda import card
from tokentide.engine.cuda.work import FAR_ROWS, FAR_STEP, FarRun
from tokentide.engine.kernels import AttentionLayer
from tokentide.engine.kv_cache import Pages

_PIECES = (4 * FAR_STEP, FAR_STEP)
_SUPPORTED = card.IS_HOPPER and torch.backends.cudnn.is_available()
LONGEST_REHEARSAL = sum(_PIECES)
"""A chunk that starts here meets every size of piece."""


def takes(layer: AttentionLayer) -> bool:
    return (
        _SUPPORTED and layer.shape.head_dim in (64, 128) and not (layer.shape.window or layer.cap)
    )


def attend(
    layer: AttentionLayer, qkv: Tensor, pages: Pages, runs: list[FarRun], out: Tensor
) -> Tensor:
    """Writes the runs' rows of `out`. Returns the logarithms of their sums of weights."""
    heads, dim = out.shape[1:]
    masses = out.new_empty(len(out), heads, dtype=torch.float32)
    all_queries = qkv.view(len(qkv), -1, dim)[:, :: 2 if layer.gated else 1][:, :heads]
    for run in runs:
        rows = slice(run.first_row, run.first_row + run.num_rows)
        queries = qkv.new_zeros(FAR_ROWS, heads, dim)
        queries[: run.num_rows] = all_queries[rows]
        for index, (keys_and_values, causal) in enumerate(_pieces(layer, pages, run, qkv.dtype)):
            part, mass = _attend_piece(layer, queries, keys_and_values, causal)
            part, mass = part[: run.num_rows], mass[: run.num_rows]
            if index:
                share = (mass - masses[rows]).sigmoid_().to(out.dtype)
                out[rows].lerp_(part, share[..., None])
                masses[rows] = masses[rows].logaddexp(mass)
            else:
                out[rows], masses[rows] = part, mass
    return masses


def _pieces(
    layer: AttentionLayer, pages: Pages, run: FarRun, dtype: torch.dtype
) -> Iterator[tuple[Tensor, bool]]:
    """Each with whether a row sees only the keys up to its own."""
    start = 0
    while start < run.num_keys:
        size = next(size for size in _PIECES if start + size <= run.num_keys)
        yield _gather(layer, pages, run.slot, start, size).to(dtype), False
        start += size
    if run.adjoins:
        own = _gather(layer, pages, run.slot, start, run.num_rows).to(dtype)
        yield F.pad(own, (0, 0, 0, FAR_ROWS - run.num_rows)), True


def _gather(layer: AttentionLayer, pages: Pages, slot: int, start: int, size: int) -> Tensor:
    """[keys then values, KV head, token, head_dim]."""
    kv_heads, dim = layer.shape.num_kv_heads, layer.shape.head_dim
    page = pages.values.shape[1] // (2 * kv_heads * dim)
    blocks = pages.table[slot, start // page : -(-(start + size) // page)]
    # In the widest type there is, since indexing moves one element at a time.
    wide: Tensor = (
        pages.values[:: pages.stride].view(torch.complex128).unflatten(1, (2 * kv_heads, -1))
    )
    copy = wide.transpose(0, 1).index_select(1, blocks).view(pages.values.dtype)
    copy = copy.view(2, kv_heads, -1, dim)[:, :, :size]
    scales = layer.cache_scales
    return copy if scales is None else copy.float().mul_(scales[:, :, None, None])


def _attend_piece(
    layer: AttentionLayer, queries: Tensor, keys_and_values: Tensor, causal: bool
) -> tuple[Tensor, Tensor]:
    operands = queries.transpose(0, 1)[None], *keys_and_values[:, None]
    # The public function does not return the sums of weights.
    out, masses, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *operands, None, True, is_causal=causal, scale=layer.scale
    )
    return out[0].transpose(0, 1), masses.view(-1, FAR_ROWS).T
