"""Attention to the far keys of a very long prompt, by cuDNN.

On Hopper it is 1.4 times as fast as our kernel. But it cannot read pages, and it plans anew for
each shape. So it gets copies, in a few fixed sizes, and our kernel does any keys left over.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tokentide.engine.cuda import card
from tokentide.engine.cuda.work import FAR_ROWS, FAR_STEP, FarRun
from tokentide.engine.kernels import AttentionLayer
from tokentide.engine.kv_cache import Pages

_PIECES = (4 * FAR_STEP, FAR_STEP)
_MERGED_HEADS = 16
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
    for run in runs:
        rows = _padded(qkv[run.first_row :]).view(FAR_ROWS, -1, dim)
        queries = rows[:, :: 2 if layer.gated else 1][:, :heads]
        for index, (keys_and_values, causal) in enumerate(_pieces(layer, pages, run, qkv.dtype)):
            part, mass = _attend_piece(layer, queries, keys_and_values, causal)
            _merge[(run.num_rows, triton.cdiv(heads, _MERGED_HEADS))](
                out,
                masses,
                part,
                mass,
                run.first_row,
                index,
                part.stride(),
                mass.stride(),
                heads,
                dim,
                _MERGED_HEADS,
            )
    return masses


@triton.jit(do_not_specialize=["first_row", "index"])
def _merge(
    out: tl.tensor,
    masses: tl.tensor,
    part: tl.tensor,
    part_masses: tl.tensor,
    first_row: tl.tensor,
    index: tl.tensor,
    STRIDES: tl.constexpr,
    MASS_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Joins the result for a run's piece number `index` to that for the pieces before it."""
    row, heads = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    dims, real = tl.arange(0, DIM)[None, :], heads < HEADS
    places = (first_row + row).to(tl.int64) * HEADS + heads
    targets = out + places[:, None] * DIM + dims
    result = tl.load(part + row * STRIDES[0] + heads[:, None] * STRIDES[1] + dims, real[:, None])
    result = result.to(tl.float32)
    mass = tl.load(part_masses + row * MASS_STRIDES[0] + heads * MASS_STRIDES[1], real)
    if index > 0:
        earlier = tl.load(masses + places, real)
        result += tl.sigmoid(earlier - mass)[:, None] * (tl.load(targets, real[:, None]) - result)
        mass = tl.maximum(mass, earlier) + tl.log(1 + tl.exp(-tl.abs(mass - earlier)))
    tl.store(targets, result, real[:, None])
    tl.debug_barrier()  # Every thread has read the old masses.
    tl.store(masses + places, mass, real)


def _padded(rows: Tensor) -> Tensor:
    """The first `FAR_ROWS` along the last axis but one."""
    missing = FAR_ROWS - rows.shape[-2]
    return F.pad(rows, (0, 0, 0, missing)) if missing > 0 else rows[..., :FAR_ROWS, :]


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
        yield _padded(_gather(layer, pages, run.slot, start, run.num_rows).to(dtype)), True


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
