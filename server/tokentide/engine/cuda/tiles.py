"""One tile of a product, for any format: the inner loop of experts, and of quantized matrices."""

from typing import NamedTuple

import triton
import triton.language as tl

from tokentide.engine.cuda import formats, overlap
from tokentide.engine.cuda.formats import Format

MOST_ROWS_UNWIDENED = 128
"""Beyond so many rows for a matrix, one that tensor cores cannot take is first widened whole."""


class Tiling(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int


def choose_tiling(rows: float, form: Format) -> Tiling:
    """Few rows wait for the weights, and many for arithmetic."""
    if form.kind in ("int4", "mxfp4"):
        # With under four warps, Triton takes the older instruction, which suits thin tiles.
        if rows <= 32:
            return Tiling(16 if rows <= 16 else 32, 128, 128, 2, 3)
        return Tiling(64, 128, 128, 4, 4)
    if form.kind == "fp8":
        height, stages = (16, 3) if rows <= 16 else (64, 4)
        return Tiling(height, 128, 128, 4, stages if overlap.SUPPORTED else 2)
    if rows <= 12:
        return Tiling(16, 64, 128, 4, 4)
    # Cards before Hopper have less shared memory than the largest tiles need.
    if rows <= 96 or not overlap.SUPPORTED:
        return Tiling(64, 128, 64, 4, 4)
    return Tiling(128, 256, 64, 8, 4) if form.inputs > 1024 else Tiling(128, 128, 64, 4, 3)


@triton.jit
def _load_weights(
    starts: tl.tensor, columns: tl.tensor, F: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    sources, inside = starts[:, None] + columns[None, :], columns[None, :] < F.inputs
    return tl.load(sources, inside, other=0) if F.inputs % K else tl.load(sources)


@triton.jit
def _load_inputs(
    starts: tl.tensor,
    real: tl.tensor,
    order: tl.tensor,
    expert: tl.tensor,
    columns: tl.tensor,
    F: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """Padding rows read nothing. If they repeated a real row, all programs would queue for it."""
    inside = real[:, None] & (columns[None, :] < F.inputs) if F.inputs % K else real[:, None]
    places = formats.input_places(order, expert, columns, F)
    return tl.load(starts[:, None] + places[None, :], inside, other=0)


@triton.jit
def _wrap(step: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.where(step < end, step, step - end + first)


@triton.jit
def multiply(
    inputs: tl.tensor,
    real: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    expert: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    F: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[input, output], over the steps `first` to `end` of K columns. `inputs` points at rows.

    A quantized matrix is the left operand, since only that one can come from registers. Its
    loop names its STAGES, or the scales would not be fetched ahead with the codes.
    """
    starts, depth = codes + (expert * F.height + outputs) * F.width, tl.arange(0, K)
    narrow = inputs.dtype.element_ty
    if F.kind == "plain":
        total = tl.zeros((inputs.shape[0], outputs.shape[0]), tl.float32)
        for step in range(first, end):
            start = step * K
            weights = _load_weights(starts, start + depth, F, K)
            total = tl.dot(
                _load_inputs(inputs, real, order, expert, start + depth, F, K), weights.T, total
            )
    elif F.kind == "fp8":
        turned = tl.zeros((outputs.shape[0], inputs.shape[0]), tl.float32)
        for step in tl.range(first, end, num_stages=STAGES):
            start = step * K
            scale = tl.load(scales + formats.scale_places(expert, outputs, start, F))
            stored = _load_weights(starts, start + depth, F, K)
            values = _load_inputs(inputs, real, order, expert, start + depth, F, K)
            if narrow == tl.uint8:
                stored = stored.to(tl.float8e4nv, bitcast=True)
                part = tl.dot(stored, values.to(tl.float8e4nv, bitcast=True).T)
            else:
                part = tl.dot(formats.from_fp8(stored, narrow), values.T)
            turned += part * scale[:, None]
        total = turned.T
    else:
        turned = tl.zeros((outputs.shape[0], inputs.shape[0]), tl.float32)
        # Tiles begin at different steps, or all would queue for the same few inputs.
        begin = first + tl.min(outputs) // outputs.shape[0] % (end - first)
        for step in tl.range(begin, begin + end - first, num_stages=STAGES):
            start = _wrap(step, first, end) * K
            scale_and_zero = formats.load_scales(scales, zeros, expert, outputs, start, F, K)
            halves = formats.load_tile(codes, scale_and_zero, expert, outputs, start, F, K, narrow)
            for half in tl.static_range(2):
                columns = formats.half_columns(start, K) + 16 * half
                values = _load_inputs(inputs, real, order, expert, columns, F, K)
                turned = tl.dot(halves[half], values.T, turned)
        total = turned.T
    return total
