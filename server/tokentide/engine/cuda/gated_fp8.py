"""A gated FP8 matrix times many rows on Hopper, with the scales and the gate in one kernel.

The product is a little slower than cuBLAS's, but it writes half as much for the next kernel.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tokentide.engine.cuda import card, elementwise, overlap
from tokentide.engine.cuda.elementwise import join
from tokentide.engine.cuda.formats import DeviceMatrix
from tokentide.engine.kernels import Gate, Operand
from tokentide.engine.matrices import FP8

_SIDE = 128
"""A tile has so many rows, and so many outputs in each half of the matrix."""
# Tiles go down so many rows before they go across, which keeps their inputs in the cache.
_BAND = tl.constexpr(16)
_LEAST_ROWS = 256
# cuBLAS has tiles of many shapes, so it wins where ours would leave much of the GPU idle.
_LEAST_BUSY = 0.85


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    out: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    num_rows: tl.tensor,
    F: tl.constexpr,
    GATE: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Each program takes many tiles."""
    HALF: tl.constexpr = F.height // 2
    ACROSS: tl.constexpr = HALF // SIDE
    down, places = tl.cdiv(num_rows, SIDE), tl.arange(0, SIDE)
    overlap.await_inputs()
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        top, in_band = tile // (_BAND * ACROSS) * _BAND, tile % (_BAND * ACROSS)
        depth = tl.minimum(down - top, _BAND)
        row, column = (top + in_band % depth) * SIDE, in_band // depth * SIDE
        total = tl.zeros((SIDE, 2 * SIDE), tl.float32)
        for step in range((F.inputs + SIDE - 1) // SIDE):
            weights = codes.load([0, column, step * SIDE]).reshape(2 * SIDE, SIDE)
            total = tl.dot(x.load([row, step * SIDE]), weights.T, total)
        scale = tl.load(row_scales + row + places, row + places < num_rows)[:, None]
        first, up = (total * scale).reshape(SIDE, 2, SIDE).permute(0, 2, 1).split()
        first = _finish(first, column_scales, bias, column + places)
        up = _finish(up, column_scales, bias, HALF + column + places)
        out.store([row, column], join(first, up, GATE).to(out.dtype))


@triton.jit
def _finish(values: tl.tensor, scales: tl.tensor, bias: tl.tensor, columns: tl.tensor) -> tl.tensor:
    values *= tl.load(scales + columns)[None, :]
    return values if bias is None else values + tl.load(bias + columns)[None, :]


def takes(x: Operand, matrix: DeviceMatrix) -> bool:
    rows, form = len(x.values), matrix.format
    if not (card.IS_HOPPER and matrix.fp8_inputs and form.groups == 1 and rows >= _LEAST_ROWS):
        return False
    across, rest = divmod(form.height, 2 * _SIDE)
    rounds = triton.cdiv(across * triton.cdiv(rows, _SIDE), card.MULTIPROCESSORS)
    return not rest and across * rows / _SIDE >= _LEAST_BUSY * rounds * card.MULTIPROCESSORS


def gated(x: Operand, matrix: DeviceMatrix, bias: Tensor | None, gate: Gate) -> Tensor:
    out = x.values.new_empty(len(x.values), matrix.format.height // 2)
    values, row_scales = elementwise.prepare(x, matrix)
    halves = matrix.codes.view(FP8).unflatten(0, (2, -1))
    _multiply[(card.MULTIPROCESSORS,)](
        TensorDescriptor.from_tensor(values.view(FP8), [_SIDE, _SIDE]),
        TensorDescriptor.from_tensor(halves, [2, _SIDE, _SIDE]),
        TensorDescriptor.from_tensor(out, [_SIDE, _SIDE]),
        row_scales,
        matrix.tensors[1],
        bias,
        len(out),
        matrix.format,
        gate,
        _SIDE,
        num_warps=8,
        num_stages=4,
        launch_pdl=overlap.SUPPORTED,
    )
    return out
