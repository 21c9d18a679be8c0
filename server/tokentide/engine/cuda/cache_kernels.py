"""Norms and rotates a row's heads, and writes its keys and values to the cache.

A page holds [keys then values, KV head, token, head_dim]. `G` is the layer's `Geometry`.
"""

import triton
import triton.language as tl

from tokentide.engine.cuda import formats, overlap


@triton.jit
def _load(
    heads: tl.tensor, dims: tl.tensor, inside: tl.tensor, norm_weight: tl.tensor
) -> tl.tensor:
    values = tl.load(heads + dims, inside, other=0).to(tl.float32)
    if norm_weight is not None:
        values *= tl.load(norm_weight + dims, inside, other=0)
    return values


@triton.jit
def _store(targets: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    if targets.dtype.element_ty == tl.uint8:
        values = formats.to_fp8(values)
    tl.store(targets, values, inside)


@triton.jit
def _move_heads(
    sources: tl.tensor,
    targets: tl.tensor,
    real: tl.tensor,
    gain: tl.tensor,
    norm_weight: tl.tensor,
    rotary_row: tl.tensor,
    G: tl.constexpr,
    EPS: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
) -> None:
    """Pointers are to the start of each head, as a column. Targets may be the sources."""
    dims = tl.arange(0, G.dim_block)[None, :] + tl.zeros_like(real).to(tl.int32)
    inside = real & (dims < G.dim)
    if norm_weight is not None:
        whole = _load(sources, dims, inside, None)
        gain *= tl.rsqrt(tl.sum(whole * whole, 1) / G.dim + EPS)[:, None]
    if rotary_row is not None:
        pairs = tl.arange(0, G.dim_block // 2)[None, :] + tl.zeros_like(real).to(tl.int32)
        paired = real & (pairs < PAIRS)
        first = _load(sources, pairs, paired, norm_weight) * gain
        second = _load(sources, pairs + DISTANCE, paired, norm_weight) * gain
        cos, sin = tl.load(rotary_row + pairs, paired), tl.load(rotary_row + PAIRS + pairs, paired)
        _store(targets + pairs, first * cos - second * sin, paired)
        _store(targets + pairs + DISTANCE, second * cos + first * sin, paired)
        inside &= (dims >= PAIRS) & ((dims < DISTANCE) | (dims >= DISTANCE + PAIRS))
    if rotary_row is None or G.dim > 2 * PAIRS:
        _store(targets + dims, _load(sources, dims, inside, norm_weight) * gain, inside)


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
    pages: tl.tensor,
    cache_scales: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rotary_rows: tl.tensor,
    rotary: tl.tensor,
    query_gains: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    G: tl.constexpr,
    HOLDS: tl.constexpr,
    EPS: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
) -> None:
    """One program for a row's HEADS_BLOCK query heads, which stay in `qkv`, or so many KV heads."""
    row = tl.program_id(0)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    block = tl.load(table + slot * G.table_stride + position // G.page, slot >= 0).to(tl.int64)
    if rotary is not None:
        rotary += tl.load(rotary_rows + row) * 2 * PAIRS
    overlap.await_inputs()
    if slot < 0:
        return
    QUERY_HEADS: tl.constexpr = (G.heads + HEADS_BLOCK - 1) // HEADS_BLOCK * HEADS_BLOCK
    source = qkv + row.to(tl.int64) * G.row_stride
    heads = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[:, None]
    if tl.program_id(1) * HEADS_BLOCK < QUERY_HEADS:
        queries, real = source + heads * G.query_stride, heads < G.heads
        gain = 1.0 if query_gains is None else tl.load(query_gains + position)
        _move_heads(queries, queries, real, gain, query_norm, rotary, G, EPS, PAIRS, DISTANCE)
    else:
        kv_heads = heads - QUERY_HEADS
        real = kv_heads < G.kv_heads
        keys = source + G.heads * G.query_stride + kv_heads * G.dim
        values = keys + (G.kv_heads * G.dim if HOLDS == "qkv" else 0)
        key_gain, value_gain = 1.0, 1.0
        if cache_scales is not None:
            key_gain /= tl.load(cache_scales + kv_heads, real, other=1)
            value_gain /= tl.load(cache_scales + G.kv_heads + kv_heads, real, other=1)
        cached = pages + block * G.block_stride + (kv_heads * G.page + position % G.page) * G.dim
        _move_heads(keys, cached, real, key_gain, key_norm, rotary, G, EPS, PAIRS, DISTANCE)
        cached += G.kv_heads * G.page * G.dim
        _move_heads(values, cached, real, value_gain, value_norm, None, G, EPS, PAIRS, DISTANCE)
