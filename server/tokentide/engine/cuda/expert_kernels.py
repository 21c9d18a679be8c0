"""A mixture of experts with no sort and no wait for the host, so that CUDA graphs can hold it.

A *pair* is one row and one of its chosen experts, numbered row * choices + choice. The router
appends each pair to its expert's list, in any order: a pair's result does not depend on its place.
"""

import triton
import triton.language as tl

from tokentide.engine.cuda import overlap, tiles
from tokentide.engine.cuda.elementwise import join


@triton.jit(do_not_specialize=["num_rows"])
def route(
    logits: tl.tensor,
    gains: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    num_rows: tl.tensor,
    AMONG_ALL: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    CHOICES_BLOCK: tl.constexpr,
) -> None:
    """One program a row. `members` is [expert, place], and `counts` has each list's length."""
    row = tl.program_id(0)
    everyone, places = tl.arange(0, EXPERTS_BLOCK), tl.arange(0, CHOICES_BLOCK)
    overlap.await_inputs()
    scores = tl.load(logits + row * EXPERTS + everyone, everyone < EXPERTS).to(tl.float32)
    # A padding row may hold NaN, and must still choose distinct experts.
    scores = tl.where(tl.abs(scores) < 1e30, scores, 0)
    scores = tl.where(everyone < EXPERTS, scores, -float("inf"))
    best = tl.max(scores)
    total = tl.sum(tl.exp(scores - best))
    chosen = tl.zeros((CHOICES_BLOCK,), tl.int32)
    weights = tl.zeros((CHOICES_BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        score = tl.max(scores)
        expert = tl.min(tl.where(scores == score, everyone, EXPERTS))
        chosen = tl.where(places == choice, expert, chosen)
        weights = tl.where(places == choice, tl.exp(score - best), weights)
        scores = tl.where(everyone == expert, -float("inf"), scores)
    weights /= total if AMONG_ALL else tl.sum(weights)
    if gains is not None:
        weights *= tl.load(gains + chosen)
    pairs, real = row * CHOICES + places, places < CHOICES
    tl.store(experts + pairs, chosen, real)
    tl.store(shares + pairs, weights, real)
    if counts is not None:
        place = tl.atomic_add(counts + chosen, 1, real, sem="relaxed")
        tl.store(members + chosen * num_rows + place, pairs, real)


@triton.jit(do_not_specialize=["num_rows"])
def multiply(
    x: tl.tensor,
    row_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    biases: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    GATE: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    F: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program for M pairs of one expert, and N rows of its matrix. `out` has a row a pair."""
    HEIGHT: tl.constexpr = F.height
    tile, part = tl.program_id(0) // tl.cdiv(HEIGHT, N), tl.program_id(0) % tl.cdiv(HEIGHT, N)
    everyone = tl.arange(0, EXPERTS_BLOCK)
    overlap.await_inputs()
    sizes = tl.load(counts + everyone, everyone < EXPERTS, other=0)
    num_tiles = tl.cdiv(sizes, M)
    earlier = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(earlier, num_tiles, 0))) * M + tl.arange(0, M)
    real = places < tl.load(counts + expert)
    pairs = tl.load(members + expert * num_rows + places, real, other=0).to(tl.int64)

    columns = tl.minimum(part * N + tl.arange(0, N), HEIGHT - 1)
    if GATE is not None:  # Gate and up take turns, so that one thread ends up with both.
        columns = columns // 2 + columns % 2 * (HEIGHT // 2)
    rows, expert = pairs // PAIRS_PER_INPUT, expert.to(tl.int64)
    STEPS: tl.constexpr = (F.inputs + K - 1) // K
    inputs = x + rows * F.inputs
    total = tiles.multiply(
        inputs, real, codes, scales, zeros, order, expert, columns, 0, STEPS, F, K, STAGES
    )
    if row_scales is not None:
        total *= tl.load(row_scales + rows)[:, None]
    if biases is not None:
        total += tl.load(biases + expert * HEIGHT + columns).to(tl.float32)[None, :]

    HALVES: tl.constexpr = 1 if GATE is None else 2
    if GATE is not None:
        first, up = total.reshape(M, N // 2, 2).split()
        total = join(first, up, GATE)
    targets = part * (N // HALVES) + tl.arange(0, N // HALVES)[None, :]
    inside = real[:, None] & (targets < HEIGHT // HALVES)
    tl.store(out + pairs[:, None] * (HEIGHT // HALVES) + targets, total, inside)


@triton.jit
def combine(
    results: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    residual: tl.tensor,
    GAIN: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds each row's pairs to it, in the order of its choices, and empties the experts' lists."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    overlap.await_inputs()
    total = tl.load(residual + row * WIDTH + columns, inside).to(tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = row * CHOICES + choice
        result = tl.load(results + pair * WIDTH + columns, inside).to(tl.float32)
        total += GAIN * tl.load(shares + pair) * result
    tl.store(residual + row * WIDTH + columns, total, inside)
    if row == 0:
        everyone = tl.arange(0, EXPERTS_BLOCK)
        tl.store(counts + everyone, 0, everyone < EXPERTS)
