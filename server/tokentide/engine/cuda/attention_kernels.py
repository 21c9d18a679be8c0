"""Paged attention. A block of the cache holds [keys then values, KV head, token, head_dim].

Kernels take their work from lists on the device (`attention.py` writes them), and an empty entry
does nothing. So one recorded launch serves every batch up to its size.
"""

import triton
import triton.language as tl

from tokentide.engine.cuda import overlap

# Finite, so that a row which has seen no key yet subtracts to 0 and not to NaN.
_NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _norm_and_rotate(
    source: tl.tensor,
    inside: tl.tensor,
    norm_weight: tl.tensor,
    rotary_row: tl.tensor,
    EPS: tl.constexpr,
    DIM: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns both halves of each head that `source` ([head, half]) points at."""
    half = tl.arange(0, HALF_BLOCK)[None, :]
    in_half = half < DIM // 2
    first = tl.load(source, inside, other=0).to(tl.float32)
    second = tl.load(source + DIM // 2, inside, other=0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / DIM + EPS)[:, None]
        first *= scale * tl.load(norm_weight + half, in_half).to(tl.float32)
        second *= scale * tl.load(norm_weight + DIM // 2 + half, in_half).to(tl.float32)
    if rotary_row is not None:
        cos = tl.load(rotary_row + half, in_half)
        sin = tl.load(rotary_row + DIM // 2 + half, in_half)
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    block_table: tl.tensor,
    rotary: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    EPS: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_HEADS_BLOCK: tl.constexpr,
) -> None:
    """One program a row. Queries stay in `qkv`; keys and values go to the cache."""
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    block = tl.load(block_table + slot * TABLE_WIDTH + position // PAGE, slot >= 0).to(tl.int64)
    overlap.await_inputs()
    if slot < 0:
        return
    source = qkv + row.to(tl.int64) * (HEADS + 2 * KV_HEADS) * DIM
    if rotary is not None:
        rotary += position * DIM
    half = tl.arange(0, DIM_BLOCK // 2)[None, :]

    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    in_queries = (heads < HEADS) & (half < DIM // 2)
    queries = source + heads * DIM + half
    query_first, query_second = _norm_and_rotate(
        queries, in_queries, query_norm, rotary, EPS, DIM, DIM_BLOCK // 2
    )
    kv_heads = tl.arange(0, KV_HEADS_BLOCK)[:, None]
    in_keys = (kv_heads < KV_HEADS) & (half < DIM // 2)
    keys = source + (HEADS + kv_heads) * DIM + half
    key_first, key_second = _norm_and_rotate(
        keys, in_keys, key_norm, rotary, EPS, DIM, DIM_BLOCK // 2
    )
    value_first = tl.load(keys + KV_HEADS * DIM, in_keys)
    value_second = tl.load(keys + KV_HEADS * DIM + DIM // 2, in_keys)

    tl.debug_barrier()  # With few heads, two threads may hold the same query.
    tl.store(queries, query_first, in_queries)
    tl.store(queries + DIM // 2, query_second, in_queries)
    cached = pages + ((block * 2 * KV_HEADS + kv_heads) * PAGE + position % PAGE) * DIM + half
    tl.store(cached, key_first, in_keys)
    tl.store(cached + DIM // 2, key_second, in_keys)
    tl.store(cached + KV_HEADS * PAGE * DIM, value_first, in_keys)
    tl.store(cached + KV_HEADS * PAGE * DIM + DIM // 2, value_second, in_keys)


@triton.jit
def _attend_pages(
    queries: tl.tensor,
    query_positions: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    head_pages: tl.tensor,
    table_row: tl.tensor,
    first_page: tl.tensor,
    end_page: tl.tensor,
    last_position: tl.tensor,
    MASKED: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Extends a running softmax, in base 2. Without MASKED every query sees every key."""
    tokens = tl.arange(0, PAGE)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    offsets = tokens[:, None] * DIM + dims
    for page in range(first_page, end_page):
        start = head_pages + tl.load(table_row + page).to(tl.int64) * (2 * KV_HEADS * PAGE * DIM)
        key_positions = page * PAGE + tokens
        if MASKED or DIM != DIM_BLOCK:
            # Unwritten memory may hold NaN, which a weight of 0 would not remove.
            written = (key_positions[:, None] <= last_position) & (dims < DIM)
            keys = tl.load(start + offsets, written, other=0)
            values = tl.load(start + KV_HEADS * PAGE * DIM + offsets, written, other=0)
        else:
            keys = tl.load(start + offsets)
            values = tl.load(start + KV_HEADS * PAGE * DIM + offsets)
        scores = tl.dot(queries, tl.trans(keys))
        if MASKED:
            distance = query_positions[:, None] - key_positions[None, :]
            visible = distance >= 0
            if WINDOW:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * _LOG2_E))
        weights = tl.exp2(scores * (SCALE * _LOG2_E) - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
        peak = new_peak
    return peak, total, weighted


@triton.jit
def decode(
    qkv: tl.tensor,
    pages: tl.tensor,
    block_table: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    partial_outputs: tl.tensor,
    partial_masses: tl.tensor,
    arrivals: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    MAX_PARTS: tl.constexpr,
) -> None:
    """One program per KV head and part of a context. The last part to finish merges them all."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    entry = work + item * 8
    row, slot, position = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    first_page, end_page = tl.load(entry + 3), tl.load(entry + 4)
    first_item, num_parts = tl.load(entry + 5), tl.load(entry + 6)
    # One program always waits, or the next kernel could overtake the one before this.
    if (num_parts > 0) | (item == 0):
        overlap.await_inputs()
    if num_parts == 0:
        return
    if WINDOW:
        first_page = tl.maximum(first_page, tl.maximum(position - WINDOW + 1, 0) // PAGE)

    in_group = tl.arange(0, ROWS) < GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS)
    dims = tl.arange(0, DIM_BLOCK)
    inside = in_group[:, None] & (dims < DIM)[None, :]
    by_head = heads[:, None] * DIM + dims[None, :]
    queries = tl.load(qkv + row * (HEADS + 2 * KV_HEADS) * DIM + by_head, inside, other=0)
    peak, total, weighted = _attend_pages(
        queries,
        tl.zeros((ROWS,), tl.int32) + position,
        tl.full((ROWS,), _NO_SCORE, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, DIM_BLOCK), tl.float32),
        pages + kv_head * PAGE * DIM,
        block_table + slot * TABLE_WIDTH,
        first_page,
        end_page,
        position,
        True,
        SCALE,
        WINDOW,
        KV_HEADS,
        DIM,
        PAGE,
        DIM_BLOCK,
    )
    total = tl.maximum(total, 1e-30)  # A part may lie wholly before the window.
    result = weighted / total[:, None]
    if num_parts == 1:
        tl.store(out + row * HEADS * DIM + by_head, result, inside)
        return

    tl.store(partial_outputs + item * HEADS * DIM + by_head, result, inside)
    tl.store(partial_masses + item * HEADS + heads, peak + tl.log2(total), in_group)
    tl.debug_barrier()
    counter = arrivals + row * KV_HEADS + kv_head
    if tl.atomic_add(counter, 1) == num_parts - 1:
        tl.store(counter, 0)
        parts = tl.arange(0, MAX_PARTS)
        for member in tl.static_range(GROUP):
            head = kv_head * GROUP + member
            entries = (first_item + parts) * HEADS + head
            masses = tl.load(
                partial_masses + entries, parts < num_parts, _NO_SCORE, cache_modifier=".cg"
            )
            outputs = tl.load(
                partial_outputs + entries[:, None] * DIM + dims[None, :],
                (parts < num_parts)[:, None] & (dims < DIM)[None, :],
                0,
                cache_modifier=".cg",
            )
            shares = tl.exp2(masses - tl.max(masses))
            merged = tl.sum(outputs * shares[:, None], 0) / tl.sum(shares)
            tl.store(out + (row * HEADS + head) * DIM + dims, merged, dims < DIM)


@triton.jit
def prefill(
    qkv: tl.tensor,
    pages: tl.tensor,
    block_table: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program per KV head and tile of tokens, with all the query heads that share it."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    entry, kv_head = work + tl.program_id(0) // KV_HEADS * 4, tl.program_id(0) % KV_HEADS
    first_row, num_tokens = tl.load(entry), tl.load(entry + 1)
    slot, first_position = tl.load(entry + 2), tl.load(entry + 3)
    overlap.await_inputs()
    if num_tokens == 0:
        return
    last_position = first_position + num_tokens - 1
    tokens = tl.arange(0, ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    rows = (first_row + tokens).to(tl.int64)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    inside = (tokens < num_tokens)[:, None] & (dims < DIM)
    query_starts = qkv + (rows * (HEADS + 2 * KV_HEADS) + heads) * DIM
    queries = tl.load(query_starts[:, None] + dims, inside, other=0)

    peak = tl.full((ROWS,), _NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    # The pages before the tile need no mask, unless a window cuts into them.
    boundary = (first_position + 1) // PAGE
    if WINDOW:
        boundary = tl.maximum(first_position - WINDOW + 1, 0) // PAGE
    for masked in tl.static_range(1 if WINDOW else 0, 2):
        peak, total, weighted = _attend_pages(
            queries,
            first_position + tokens,
            peak,
            total,
            weighted,
            pages + kv_head * PAGE * DIM,
            block_table + slot * TABLE_WIDTH,
            boundary if masked else 0,
            last_position // PAGE + 1 if masked else boundary,
            last_position,
            masked,
            SCALE,
            WINDOW,
            KV_HEADS,
            DIM,
            PAGE,
            DIM_BLOCK,
        )
    out_starts = out + (rows * HEADS + heads) * DIM
    tl.store(out_starts[:, None] + dims, weighted / tl.maximum(total, 1e-30)[:, None], inside)
