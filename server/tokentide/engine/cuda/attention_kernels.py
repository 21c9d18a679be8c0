"""Paged attention, on the items of `work.py` and the pages of `cache_kernels.py`.

`G` is the layer's `Geometry`.
"""

import triton
import triton.language as tl

from tokentide.engine.cuda import formats, overlap, work

# Finite, so that a row which has seen no key yet subtracts to 0 and not to NaN.
_NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)
_ITEM_FIELDS = tl.constexpr(work.ITEM_FIELDS)
_MAX_PARTS = tl.constexpr(work.MAX_PARTS)


@triton.jit
def _start_softmax(
    sinks: tl.tensor, heads: tl.tensor, counted: tl.tensor, G: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """The greatest score, the sum of weights and the weighted values, before any key."""
    DIM_BLOCK: tl.constexpr = G.dim_block
    peak, total = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        peak = tl.where(counted, tl.load(sinks + heads, counted) * _LOG2_E, peak)
        total = tl.where(counted, 1.0, total)
    return peak, total, tl.zeros((ROWS, DIM_BLOCK), tl.float32)


@triton.jit
def _attend_tiles(
    queries: tl.tensor,
    query_positions: tl.tensor,
    softmax: tl.tensor,
    head_pages: tl.tensor,
    table_row: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    last_position: tl.tensor,
    MASKED: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    """Extends a running softmax, in base 2. Without MASKED every query sees every key."""
    peak, total, weighted = softmax
    TILES_PER_PAGE: tl.constexpr = G.page // G.tile_keys
    FACTOR: tl.constexpr = (G.cap if G.cap > 0 else G.scale) * _LOG2_E
    tokens = tl.arange(0, G.tile_keys)
    dims = tl.arange(0, G.dim_block)[None, :]
    offsets = tokens[:, None] * G.dim + dims
    for tile in range(first_tile, end_tile):
        block = tl.load(table_row + tile // TILES_PER_PAGE).to(tl.int64)
        start = head_pages + block * G.block_stride + tile % TILES_PER_PAGE * G.tile_keys * G.dim
        key_positions = tile * G.tile_keys + tokens
        if MASKED or G.dim != G.dim_block:
            # Unwritten memory may hold NaN, which a weight of 0 would not remove.
            written = (key_positions[:, None] <= last_position) & (dims < G.dim)
            keys = tl.load(start + offsets, written, other=0)
            values = tl.load(start + G.kv_heads * G.page * G.dim + offsets, written, other=0)
        else:
            keys = tl.load(start + offsets)
            values = tl.load(start + G.kv_heads * G.page * G.dim + offsets)
        if G.fp8:
            keys = formats.from_fp8(keys, queries.dtype)
            values = formats.from_fp8(values, queries.dtype)
        scores = tl.dot(queries, tl.trans(keys))
        if G.cap > 0:
            scores = 2 * tl.sigmoid(scores * (2 * G.scale / G.cap)) - 1  # Their tanh.
        if MASKED:
            distance = query_positions[:, None] - key_positions[None, :]
            visible = distance >= 0
            if G.window:
                visible &= distance < G.window
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * FACTOR)
        weights = tl.exp2(scores * FACTOR - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
        peak = new_peak
    return peak, total, weighted


@triton.jit
def _for_cache(
    queries: tl.tensor, cache_scales: tl.tensor, kv_head: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """Against FP8, queries take the keys' scale, and the type that FP8 turns into fastest."""
    if G.fp8:
        if cache_scales is not None:
            queries = (queries * tl.load(cache_scales + kv_head)).to(queries.dtype)
        if queries.dtype == tl.bfloat16:
            queries = queries.to(tl.float16)
    return queries


@triton.jit
def _average(
    softmax: tl.tensor, cache_scales: tl.tensor, kv_head: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    _, total, weighted = softmax
    scale = 1.0 if cache_scales is None else tl.load(cache_scales + G.kv_heads + kv_head)
    # A short window leaves some parts of a context empty.
    return weighted * (scale / tl.maximum(total, 1e-30))[:, None]


@triton.jit
def _first_visible_tile(position: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tl.maximum(position - G.window + 1, 0) // G.tile_keys if G.window else position * 0


@triton.jit
def decode(
    qkv: tl.tensor,
    pages: tl.tensor,
    cache_scales: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    partial_outputs: tl.tensor,
    partial_masses: tl.tensor,
    arrivals: tl.tensor,
    G: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program per KV head and part of a context. The last part to finish merges them all."""
    item, kv_head = tl.program_id(0) // G.kv_heads, tl.program_id(0) % G.kv_heads
    entry = items + item * _ITEM_FIELDS
    row, slot, position = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    part, num_parts = tl.load(entry + 3), tl.load(entry + 4)
    # One program always waits, or the next kernel could overtake the one before this.
    if (num_parts > 0) | (item == 0):
        overlap.await_inputs()
    if num_parts == 0:
        return
    first_tile, end_tile = _first_visible_tile(position, G), position // G.tile_keys + 1
    share = tl.cdiv(end_tile - first_tile, num_parts)
    first_tile += part * share

    in_group = tl.arange(0, ROWS) < G.group
    heads = kv_head * G.group + tl.arange(0, ROWS)
    dims = tl.arange(0, G.dim_block)
    inside = in_group[:, None] & (dims < G.dim)[None, :]
    query_starts = qkv + row * G.row_stride + heads[:, None] * G.query_stride
    softmax = _attend_tiles(
        _for_cache(
            tl.load(query_starts + dims[None, :], inside, other=0), cache_scales, kv_head, G
        ),
        tl.zeros((ROWS,), tl.int32) + position,
        _start_softmax(sinks, heads, tl.arange(0, ROWS) < tl.where(part == 0, G.group, 0), G, ROWS),
        pages + kv_head * G.page * G.dim,
        table + slot * G.table_stride,
        first_tile,
        tl.minimum(first_tile + share, end_tile),
        position,
        True,
        G,
    )
    result = _average(softmax, cache_scales, kv_head, G)
    by_head = heads[:, None] * G.dim + dims[None, :]
    if num_parts == 1:
        tl.store(out + row * G.heads * G.dim + by_head, result, inside)
        return

    tl.store(partial_outputs + item * G.heads * G.dim + by_head, result, inside)
    mass = softmax[0] + tl.log2(tl.maximum(softmax[1], 1e-30))
    tl.store(partial_masses + item * G.heads + heads, mass, in_group)
    tl.debug_barrier()
    counter = arrivals + row * G.kv_heads + kv_head
    if tl.atomic_add(counter, 1) == num_parts - 1:
        tl.store(counter, 0)
        parts = tl.arange(0, _MAX_PARTS)
        for member in tl.range(G.group, loop_unroll_factor=4 if G.dim_block <= 128 else 1):
            head = kv_head * G.group + member
            entries = (item - part + parts) * G.heads + head
            masses = tl.load(
                partial_masses + entries, parts < num_parts, _NO_SCORE, cache_modifier=".cg"
            )
            outputs = tl.load(
                partial_outputs + entries[:, None] * G.dim + dims[None, :],
                (parts < num_parts)[:, None] & (dims < G.dim)[None, :],
                0,
                cache_modifier=".cg",
            )
            shares = tl.exp2(masses - tl.max(masses))
            merged = tl.sum(outputs * shares[:, None], 0) / tl.sum(shares)
            tl.store(out + (row * G.heads + head) * G.dim + dims, merged, dims < G.dim)


@triton.jit
def prefill(
    qkv: tl.tensor,
    pages: tl.tensor,
    cache_scales: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    far_masses: tl.tensor,
    G: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program per KV head and tile of an item, with all the query heads that share it.

    With `far_masses`, `out` already holds the result for an item's far keys.
    """
    tile, kv_head = tl.program_id(0) // G.kv_heads, tl.program_id(0) % G.kv_heads
    entry, skipped = items + tile // TILES * _ITEM_FIELDS, tile % TILES * (ROWS // G.group)
    first_row, slot = tl.load(entry) + skipped, tl.load(entry + 1)
    first_position = tl.load(entry + 2) + skipped
    num_tokens = tl.minimum(tl.load(entry + 3) - skipped, ROWS // G.group)
    overlap.await_inputs()
    if num_tokens <= 0:
        return
    last_position = first_position + num_tokens - 1
    tokens = tl.arange(0, ROWS) // G.group
    heads = kv_head * G.group + tl.arange(0, ROWS) % G.group
    rows = (first_row + tokens).to(tl.int64)
    dims = tl.arange(0, G.dim_block)[None, :]
    inside = (tokens < num_tokens)[:, None] & (dims < G.dim)
    query_starts = qkv + rows * G.row_stride + heads * G.query_stride
    queries = tl.load(query_starts[:, None] + dims, inside, other=0)
    queries = _for_cache(queries, cache_scales, kv_head, G)

    softmax = _start_softmax(sinks, heads, tokens < num_tokens, G, ROWS)
    # The keys before the tile need no mask, unless a window cuts into them.
    boundary = (first_position + 1) // G.tile_keys
    if G.window:
        boundary = _first_visible_tile(first_position, G)
    far_tiles = 0 if far_masses is None else tl.load(entry + 6) // G.tile_keys
    boundary = tl.maximum(boundary, far_tiles)
    FIRST_PASS: tl.constexpr = 1 if G.window else 0
    for masked in tl.static_range(FIRST_PASS, 2):
        softmax = _attend_tiles(
            queries,
            first_position + tokens,
            softmax,
            pages + kv_head * G.page * G.dim,
            table + slot * G.table_stride,
            boundary if masked else far_tiles,
            last_position // G.tile_keys + 1 if masked else boundary,
            last_position,
            masked,
            G,
        )
    result = _average(softmax, cache_scales, kv_head, G)
    targets = (out + (rows * G.heads + heads) * G.dim)[:, None] + dims
    if far_masses is not None:
        has_far = tokens < tl.where(far_tiles > 0, num_tokens, 0)
        far_mass = tl.load(far_masses + rows * G.heads + heads, has_far, other=_NO_SCORE)
        share = tl.sigmoid(far_mass - (softmax[0] + tl.log2(softmax[1])) / _LOG2_E)[:, None]
        result += share * (tl.load(targets, inside & has_far[:, None], other=0) - result)
    tl.store(targets, result, inside)
