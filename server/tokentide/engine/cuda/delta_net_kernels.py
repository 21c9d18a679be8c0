"""Gated DeltaNet, as `cpu/delta_net.py` describes it. `G` is the layer's `Geometry`.

One kernel convolves, the next holds a head's matrix in registers, and the last norms. Each head
keeps its own last inputs, even those that it shares with others, so no two programs write to the
same place.
"""

import triton
import triton.language as tl

from tokentide.engine.cuda import deferred, overlap, work

_ITEM_FIELDS = tl.constexpr(work.ITEM_FIELDS)
_CHUNK_LEVELS = tl.constexpr(5)
_CHUNK = tl.constexpr(32)


@triton.jit
def _find_state(
    states: tl.tensor, table_row: tl.tensor, place: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    block = tl.load(table_row + tl.load(place)).to(tl.int64)
    return states + block * G.block_stride + tl.multiple_of(tl.load(place + 1), 4)


@triton.jit
def _part_of(head: tl.tensor, PART: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """Of its query (0), key (1) or value (2): the columns of `qkvz`, and the head's channels."""
    dims = tl.arange(0, G.value_block if PART == 2 else G.key_block)
    if PART == 2:
        own, real = head * G.value_dim, dims < G.value_dim
    else:
        own, real = head // (G.heads // G.key_heads) * G.key_dim, dims < G.key_dim
    return PART * G.key_heads * G.key_dim + own + dims, PART * G.key_dim + dims, real


@triton.jit
def _convolve_part(
    rows: tl.tensor,
    tail: tl.tensor,
    conv: tl.tensor,
    out: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    position: tl.tensor,
    PART: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """`tokens` is a column, counted from `rows` at `position`. Earlier ones are in `tail`."""
    columns, channels, real = _part_of(head, PART, G)
    mixed = tl.zeros((tokens.shape[0], columns.shape[0]), tl.float32)
    TAPS: tl.constexpr = G.taps
    for tap in tl.static_range(TAPS):
        source = tokens + tap - (G.taps - 1)
        inside = real[None, :] & (source >= 0) & (tokens < length)
        values = tl.load(rows + source * G.row_stride + columns[None, :], inside, other=0)
        values = values.to(tl.float32)
        if tap < G.taps - 1:
            earlier = tail + (tokens + tap) * G.channels + channels[None, :]
            values += tl.load(
                earlier, real[None, :] & (source < 0) & (source >= -position), other=0
            )
        weights = tl.load(conv + (tap * G.heads + head) * G.channels + channels, real, other=0)
        mixed += values * weights[None, :]
    mixed *= tl.sigmoid(mixed)
    if PART < 2:
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1) + 1e-6)[:, None]
    mixed *= G.key_dim**-0.5 if PART == 0 else 1.0
    targets = out + (tokens * G.heads + head) * G.channels + channels[None, :]
    tl.store(targets, mixed, real[None, :] & (tokens < length))


@triton.jit
def convolve(
    qkvz: tl.tensor,
    conv: tl.tensor,
    states: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    mixed: tl.tensor,
    items: tl.tensor,
    G: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One program per head and item, of decodes if TOKENS is 1. `mixed` is [row, head, channel]."""
    item, head = tl.program_id(0) // G.heads, tl.program_id(0) % G.heads
    entry = items + item * _ITEM_FIELDS
    if TOKENS == 1:
        first, end = 0, _is_first_part(entry).to(tl.int32)
    else:
        first = tl.load(entry + 5)
        end = first + tl.load(entry + 3)
    row, position = (tl.load(entry) - first).to(tl.int64), tl.load(entry + 2) - first
    table_row = table + tl.load(entry + 1) * G.table_stride
    tail = _find_state(states, table_row, places + head * 4 + 2, G)
    rows, out = qkvz + row * G.row_stride, mixed + row * G.heads * G.channels
    overlap.await_inputs()
    for start in range(first, end, TOKENS):
        tokens = start + tl.arange(0, TOKENS)[:, None]
        for part in tl.static_range(3):
            _convolve_part(rows, tail, conv, out, head, tokens, end, position, part, G)
        if TOKENS == 1:  # A chunk's other items may still read the tail, so `prefill` does this.
            _keep_tail(rows, tail, head, 1, position, G)


@triton.jit
def _is_first_part(entry: tl.tensor) -> tl.tensor:
    """Only attention has a use for a decode's further items."""
    return (tl.load(entry + 3) == 0) & (tl.load(entry + 4) > 0)


@triton.jit
def _load_mixed(
    starts: tl.tensor, real: tl.tensor, PART: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    _, channels, inside = _part_of(0, PART, G)
    return tl.load(starts + channels[None, :], real & inside[None, :], other=0)


@triton.jit
def _keep_tail(
    rows: tl.tensor,
    tail: tl.tensor,
    head: tl.tensor,
    length: tl.tensor,
    position: tl.tensor,
    G: tl.constexpr,
) -> None:
    places = tl.arange(0, G.taps_block)[:, None]
    source = length + places - (G.taps - 1)
    for part in tl.static_range(3):
        columns, channels, real = _part_of(head, part, G)
        inside = real[None, :] & (places < G.taps - 1)
        kept = tail + places * G.channels + channels[None, :]
        new = tl.load(rows + source * G.row_stride + columns[None, :], inside & (source >= 0), 0)
        old = tl.load(
            kept + length * G.channels, inside & (source < 0) & (source >= -position), other=0
        )
        tl.debug_barrier()  # Every thread has read what it needs of the old ones.
        tl.store(kept, new.to(tl.float32) + old, inside)


@triton.jit
def _rates(
    strengths: tl.tensor,
    real: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """How much each token writes, and the logarithm of what it leaves of the past."""
    beta = tl.sigmoid(tl.load(strengths, real, other=0).to(tl.float32))
    logit = tl.load(strengths + G.heads, real, other=0).to(tl.float32) + tl.load(decay_bias)
    small = tl.exp(-tl.abs(logit))
    # A slow decay must not be rounded away, as it would be in 1 + small.
    softplus = tl.maximum(logit, 0) + tl.where(
        small < 1e-3, small * (1 - small / 2), tl.log(1 + small)
    )
    return tl.where(real, beta, 0), tl.where(real, -tl.load(decay_rate) * softplus, 0)


@triton.jit
def norm_and_gate(
    qkvz: tl.tensor, norm_weight: tl.tensor, out: tl.tensor, G: tl.constexpr, HEADS: tl.constexpr
) -> None:
    """One program for so many heads of a row of `out`, which it changes in place."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    dims = tl.arange(0, G.value_block)[None, :]
    columns, inside = heads * G.value_dim + dims, (dims < G.value_dim) & (heads < G.heads)
    targets = out + row * G.heads * G.value_dim + columns
    weights = tl.load(norm_weight + dims, dims < G.value_dim)
    overlap.await_inputs()
    output = tl.load(targets, inside, other=0).to(tl.float32)
    gates = qkvz + (row + 1) * G.row_stride - G.heads * G.value_dim + columns
    gate = tl.load(gates, inside, other=0).to(tl.float32)
    output *= tl.rsqrt(tl.sum(output * output, 1) / G.value_dim + G.eps)[:, None]
    tl.store(targets, output * weights * gate * tl.sigmoid(gate), inside)


@triton.jit
def _matrix_cells(start: tl.tensor, values: tl.tensor, G: tl.constexpr) -> tl.tensor:
    keys, values = tl.arange(0, G.key_block)[:, None], values[None, :]
    return start + keys * G.value_dim + values, (keys < G.key_dim) & (values < G.value_dim)


@triton.jit
def _written(real: tl.tensor, position: tl.tensor) -> tl.tensor:
    """A new sequence starts from zeros, whatever its blocks hold."""
    return real & (tl.zeros((1, 1), tl.int32) < position)


@triton.jit
def decode(
    strengths: tl.tensor,
    mixed: tl.tensor,
    decay_rates: tl.tensor,
    decay_bias: tl.tensor,
    states: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    G: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program per row, head and so many columns of its matrix, which do not affect others."""
    PARTS: tl.constexpr = G.value_block // COLUMNS
    item, head = tl.program_id(0) // PARTS // G.heads, tl.program_id(0) // PARTS % G.heads
    columns = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)
    entry = items + item * _ITEM_FIELDS
    row, position = tl.load(entry).to(tl.int64), tl.load(entry + 2)
    if not _is_first_part(entry):
        if item == 0:
            overlap.await_inputs()
        return
    table_row = table + tl.load(entry + 1) * G.table_stride
    cells, real = _matrix_cells(_find_state(states, table_row, places + head * 4, G), columns, G)
    matrix = tl.load(cells, _written(real, position), other=0, eviction_policy="evict_first")
    tail = _find_state(states, table_row, places + head * 4 + 2, G)
    matrix = deferred.catch_up(matrix, tail, position, columns, G)
    overlap.await_inputs()

    start, dims = mixed + (row * G.heads + head) * G.channels, tl.arange(0, G.key_block)
    query = tl.load(start + dims, dims < G.key_dim, other=0)
    key = tl.load(start + G.key_dim + dims, dims < G.key_dim, other=0)
    value = tl.load(start + 2 * G.key_dim + columns, columns < G.value_dim, other=0)
    own = strengths + row * 2 * G.heads + head
    beta, log_decay = _rates(own, position >= 0, decay_rates + head, decay_bias + head, G)
    matrix *= tl.exp(log_decay)
    change = beta * (value - tl.sum(key[:, None] * matrix, 0))
    matrix += key[:, None] * change[None, :]
    if deferred.is_due(position):
        tl.store(cells, matrix, real, eviction_policy="evict_first")
    else:
        deferred.note(tail, position, log_decay, key, change, columns, G)
    targets = out + (row * G.heads + head) * G.value_dim + columns
    tl.store(targets, tl.sum(query[:, None] * matrix, 0), columns < G.value_dim)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """Of 1 + `lower`, by joining the inverses of ever larger blocks on the diagonal."""
    rows, columns = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows // 2 == columns // 2, -lower, 0))
    for level in tl.static_range(1, _CHUNK_LEVELS):
        corner = tl.where((rows ^ columns) >> level == 1, lower, 0)
        inverse -= tl.dot(tl.dot(inverse, corner), inverse)
    return inverse


@triton.jit
def prefill(
    qkvz: tl.tensor,
    strengths: tl.tensor,
    mixed: tl.tensor,
    decay_rates: tl.tensor,
    decay_bias: tl.tensor,
    states: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    G: tl.constexpr,
) -> None:
    """One program per head and prefill chunk, which it goes through _CHUNK tokens at a time."""
    item, head = tl.program_id(0) // G.heads, tl.program_id(0) % G.heads
    entry = items + item * _ITEM_FIELDS
    row, position = tl.load(entry).to(tl.int64), tl.load(entry + 2)
    length = tl.where(tl.load(entry + 5) == 0, tl.load(entry + 4), 0)
    if (length > 0) | (item == 0):
        overlap.await_inputs()
    if length == 0:
        return
    table_row = table + tl.load(entry + 1) * G.table_stride
    columns = tl.arange(0, G.value_block)
    cells, real = _matrix_cells(_find_state(states, table_row, places + head * 4, G), columns, G)
    tail = _find_state(states, table_row, places + head * 4 + 2, G)
    matrix = tl.load(cells, _written(real, position), other=0)
    matrix = deferred.catch_up(matrix, tail, position, columns, G)
    narrow = qkvz.dtype.element_ty
    later, earlier = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    for start in range(0, length, _CHUNK):
        steps = start + tl.arange(0, _CHUNK)
        own = strengths + (row + steps) * 2 * G.heads + head
        beta, log_decay = _rates(own, steps < length, decay_rates + head, decay_bias + head, G)
        total, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay)
        between = tl.exp(tl.where(later >= earlier, total[:, None] - total[None, :], -float("inf")))
        beta, since_start, tokens = beta[:, None], tl.exp(total)[:, None], steps[:, None]

        starts = mixed + ((row + tokens) * G.heads + head) * G.channels
        key = _load_mixed(starts, tokens < length, 1, G)
        lower = tl.where(later > earlier, beta * between * tl.dot(key, key.T), 0)
        past = matrix.to(narrow)
        value = _load_mixed(starts, tokens < length, 2, G)
        written = tl.dot(_invert(lower), beta * (value - since_start * tl.dot(key, past)))

        query = _load_mixed(starts, tokens < length, 0, G)
        scores = (between * tl.dot(query, key.T)).to(narrow)
        output = tl.dot(scores, written.to(narrow), since_start * tl.dot(query, past))
        targets = out + ((row + tokens) * G.heads + head) * G.value_dim + columns[None, :]
        tl.store(targets, output, (tokens < length) & (columns[None, :] < G.value_dim))
        lasting = (written * tl.exp(whole - total)[:, None]).to(narrow)
        matrix = tl.dot(key.T, lasting, matrix * tl.exp(whole))
    cells, real = _matrix_cells(_find_state(states, table_row, places + head * 4, G), columns, G)
    tl.store(cells, matrix, real)
    _keep_tail(qkvz + row * G.row_stride, tail, head, length, position, G)
    deferred.clear(tail, G)
