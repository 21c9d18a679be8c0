"""A matrix times one row, with the norm before it and the gate or sum after it in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from tokentide.engine.cuda import overlap
from tokentide.engine.kernels import Norm

_ROWS, _COLUMNS, _WARPS = 4, 2048, 8  # The fastest of a sweep on an H200.


@triton.jit
def _matvec(
    x: tl.tensor,
    matrix: tl.tensor,
    norm_weight: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    # Rows past the end read the last one again, which is cheaper than a mask.
    row_starts = matrix + tl.minimum(rows, OUTPUTS - 1).to(tl.int64)[:, None] * INPUTS
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    up_products = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    for start in tl.static_range(0, INPUTS, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = columns < INPUTS
        weights = tl.load(row_starts + columns, inside, other=0, eviction_policy="evict_first")
        if GATED:
            up_starts = row_starts + OUTPUTS * INPUTS
            up = tl.load(up_starts + columns, inside, other=0, eviction_policy="evict_first")
        if start == 0:
            overlap.await_inputs()
        values = tl.load(x + columns, inside, other=0).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= tl.load(norm_weight + columns, inside, other=0).to(tl.float32)
        products += weights.to(tl.float32) * values
        if GATED:
            up_products += up.to(tl.float32) * values
    scale = 1.0
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    result = tl.sum(products, 1) * scale
    if GATED:
        result *= tl.sigmoid(result) * tl.sum(up_products, 1) * scale
    if addend is not None:
        result += tl.load(addend + rows, rows < OUTPUTS).to(tl.float32)
    tl.store(out + rows, result, rows < OUTPUTS)


def multiply(
    x: Tensor,
    matrix: Tensor,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    addend: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`gated` applies SwiGLU to the two halves of the product."""
    outputs, inputs = len(matrix) // (2 if gated else 1), matrix.shape[1]
    out = x.new_empty(1, outputs) if out is None else out
    rows = _ROWS // 2 if gated else _ROWS
    _matvec[(triton.cdiv(outputs, rows),)](
        x,
        matrix,
        norm.weight if norm else None,
        addend,
        out,
        norm.eps if norm else 0.0,
        gated,
        outputs,
        inputs,
        rows,
        min(_COLUMNS, triton.next_power_of_2(inputs)),
        num_warps=_WARPS,
        launch_pdl=overlap.SUPPORTED,
    )
    return out
