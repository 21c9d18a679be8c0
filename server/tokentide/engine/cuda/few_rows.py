"""A 4-bit matrix times a few rows, with the gate or sum after it in one kernel.

Such a product waits for its weights. So each thread loads its own codes long before it needs them,
and hands them to the tensor cores straight from its registers. A program's warps divide the inputs.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokentide.engine.cuda import formats, overlap
from tokentide.engine.cuda.elementwise import apply, join
from tokentide.engine.cuda.formats import DeviceMatrix
from tokentide.engine.kernels import Gate, Operand

# Each program reads all of the inputs, so with more rows, tiles are faster.
_MOST_ROWS = 8
# A program's outputs, its warps and how far ahead it loads: for a short matrix, and a tall one.
_TILINGS = [(32, 8, 2), (32, 4, 1)]
_TALL = 8192


@triton.jit
def _for_tensor_cores(values: tl.tensor) -> tl.tensor:
    """From [thread, row, 8 columns] to [warp, row, column], in the order that moves no value."""
    WARPS: tl.constexpr = values.shape[0] // 32
    ROWS: tl.constexpr = values.shape[1]
    by_lane = values.reshape(WARPS, 8, 4, ROWS, 2, 4)
    return by_lane.permute(0, 3, 1, 4, 2, 5).reshape(WARPS, ROWS * 8, 32)


@triton.jit
def _load_chunks(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    chunks: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    """Their codes, scales and zeros. Those past the end are all 0."""
    inside = chunks < F.inputs // 32
    # As words, since a loop would give each byte a register of its own.
    starts = codes.to(tl.pointer_type(tl.uint32)) + outputs * (F.width // 4) + chunks * 4
    sources = starts[:, :, None] + tl.arange(0, 4)
    packed = tl.load(sources, inside[:, :, None], other=0, eviction_policy="evict_first")
    places = formats.scale_places(0, outputs, chunks * 32, F)
    zero = 0.0 if zeros is None else tl.load(zeros + places, inside, other=0)
    return packed, tl.load(scales + places, inside, other=0), zero


@triton.jit
def _add_chunks(
    total: tl.tensor,
    loaded: tl.tensor,
    inputs: tl.tensor,
    order: tl.tensor,
    chunks: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    """`inputs` points at each thread's rows."""
    words, scale, zero = loaded
    packed = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.uint8)
    scale = scale.to(inputs.dtype.element_ty)[:, :, None]
    zero = zero[:, :, None] if F.kind == "int4" else 0.0
    chunks = tl.minimum(chunks, F.inputs // 32 - 1)[:, :, None]
    eighths = packed.reshape(packed.shape[0], packed.shape[1], 2, 8).permute(0, 1, 3, 2).split()
    for part in tl.static_range(4):
        weights = formats.weights_of(eighths[part % 2], scale, zero, part >= 2, F)
        columns = chunks * 32 + part * 8 + tl.arange(0, 8)
        values = _for_tensor_cores(tl.load(inputs + formats.input_places(order, 0, columns, F)))
        total = tl.dot(_for_tensor_cores(weights), values.permute(0, 2, 1), total)
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    F: tl.constexpr,
    GATE: tl.constexpr,
    GAIN: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """With a GAIN, the result is added to `out`. Weights are loaded AHEAD steps early."""
    STRIDE: tl.constexpr = 4 * WARPS
    JOINED: tl.constexpr = 1 if GATE is None else 2
    OUTPUTS: tl.constexpr = F.height // JOINED
    SHARE: tl.constexpr = N // JOINED
    threads = tl.arange(0, 32 * WARPS)[:, None]
    lanes = threads // 4 % 8
    outputs = _outputs(lanes + 8 * tl.arange(0, N // 8)[None, :], OUTPUTS, SHARE)
    rows = tl.minimum(lanes + 8 * tl.arange(0, M // 8)[None, :], num_rows - 1)[:, :, None]
    own_chunks = threads // 32 * 4 + threads % 4
    coming = ()  # type: tuple[tl.tensor, ...]
    for step in tl.static_range(AHEAD):
        coming += (_load_chunks(codes, scales, zeros, outputs, own_chunks + step * STRIDE, F),)
    overlap.await_inputs()
    total = tl.zeros((WARPS, N, M), tl.float32)
    for first in tl.range(0, F.inputs // 32, AHEAD * STRIDE, num_stages=1):
        following = ()  # type: tuple[tl.tensor, ...]
        for step in tl.static_range(AHEAD):
            chunks = first + own_chunks + step * STRIDE
            total = _add_chunks(total, coming[step], x + rows * F.inputs, order, chunks, F)
            following += (_load_chunks(codes, scales, zeros, outputs, chunks + AHEAD * STRIDE, F),)
        coming = following
    result = tl.sum(total, 0).T
    if bias is not None:
        result += tl.load(bias + _outputs(tl.arange(0, N), OUTPUTS, SHARE)).to(tl.float32)[None, :]
    if GATE is not None:
        first, up = result.reshape(M, 2, SHARE).permute(0, 2, 1).split()
        result = join(first, up, GATE)
    own_rows = tl.arange(0, M)[:, None]
    own = tl.program_id(0) * SHARE + tl.arange(0, SHARE)[None, :]
    targets, inside = out + own_rows * OUTPUTS + own, (own_rows < num_rows) & (own < OUTPUTS)
    if GAIN is not None:
        result = tl.load(targets, inside).to(tl.float32) + GAIN * result
    tl.store(targets, result, inside)


@triton.jit
def _outputs(at: tl.tensor, OUTPUTS: tl.constexpr, SHARE: tl.constexpr) -> tl.tensor:
    """A program has SHARE outputs in each half of a gated matrix."""
    return at // SHARE * OUTPUTS + tl.minimum(tl.program_id(0) * SHARE + at % SHARE, OUTPUTS - 1)


def takes(x: Operand, matrix: DeviceMatrix) -> bool:
    return len(x.values) <= _MOST_ROWS and matrix.format.kind in ("int4", "mxfp4")


def multiply(
    x: Operand, matrix: DeviceMatrix, bias: Tensor | None, *, gate: Gate | None = None
) -> Tensor:
    out = x.values.new_empty(len(x.values), matrix.format.height // (2 if gate else 1))
    _launch(x, matrix, bias, out, gate, None)
    return out


def add_to(
    residual: Tensor, x: Operand, matrix: DeviceMatrix, bias: Tensor | None, gain: float
) -> None:
    _launch(x, matrix, bias, residual, None, gain)


def _launch(
    x: Operand,
    matrix: DeviceMatrix,
    bias: Tensor | None,
    out: Tensor,
    gate: Gate | None,
    gain: float | None,
) -> None:
    outputs, warps, ahead = _TILINGS[matrix.format.height >= _TALL]
    _multiply[(triton.cdiv(matrix.format.height, outputs),)](
        apply(x),
        *matrix.tensors,
        bias,
        out,
        len(out),
        matrix.format,
        gate,
        gain,
        _MOST_ROWS,
        outputs,
        warps,
        ahead,
        num_warps=warps,
        launch_pdl=False,  # Started early, it makes a step of 4 rows a tenth slower.
    )
