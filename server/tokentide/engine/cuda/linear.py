"""Products with one matrix.

One row, a few with 4-bit weights, and many through a gate in FP8 have fused products. The rest go
to cuBLAS where that takes the format, and else to the kernel here.
"""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tokentide.engine.cuda import elementwise, few_rows, formats, gated_fp8, matvec, overlap, tiles
from tokentide.engine.cuda.elementwise import Unscaled, apply
from tokentide.engine.cuda.formats import DeviceMatrix
from tokentide.engine.kernels import Gate, Operand
from tokentide.engine.matrices import FP8

# A product of few rows is cut along its inputs until it has about so many programs.
_PROGRAMS = 512
# With more rows it is cut less, since each part writes a result for all of them.
_ROWS_FOR_ALL_PROGRAMS = 64
_LEAST_STEPS_PER_SPLIT = 4
# From here on, cuBLAS applies scales to rows and columns for less than another pass costs.
_ROWS_SCALED_BY_CUBLAS = 512


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    F: tl.constexpr,
    SPLIT_STEPS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`out` is [split, row, output]."""
    outputs = tl.program_id(0) * N + tl.arange(0, N)
    rows, split = (tl.program_id(1) * M + tl.arange(0, M)).to(tl.int64), tl.program_id(2)
    overlap.await_inputs()
    total = tiles.multiply(
        x + rows * F.inputs,
        rows < num_rows,
        codes,
        scales,
        zeros,
        order,
        tl.full((), 0, tl.int64),
        tl.minimum(outputs, F.height - 1),
        split * SPLIT_STEPS,
        tl.minimum((split + 1) * SPLIT_STEPS, (F.inputs + K - 1) // K),
        F,
        K,
        STAGES,
    )
    targets = out + (split * num_rows + rows[:, None]) * F.height + outputs[None, :]
    tl.store(targets, total, (rows < num_rows)[:, None] & (outputs < F.height)[None, :])


class _Fused(Protocol):
    """A module whose kernel ends a product with its gate or its sum."""

    def takes(self, x: Operand, matrix: DeviceMatrix) -> bool: ...

    def multiply(
        self, x: Operand, matrix: DeviceMatrix, bias: Tensor | None, *, gate: Gate | None = None
    ) -> Tensor: ...

    def add_to(
        self, residual: Tensor, x: Operand, matrix: DeviceMatrix, bias: Tensor | None, gain: float
    ) -> None: ...


_FUSED: list[_Fused] = [matvec, few_rows]


class CudaLinear:
    def __init__(self, matrix: DeviceMatrix, bias: Tensor | None) -> None:
        self._matrix = matrix
        self._bias = bias
        form = matrix.format
        self._in_fp8_cublas = matrix.fp8_inputs and form.groups == 1 and form.height % 16 == 0
        self._one = torch.ones((), device=matrix.codes.device)

    def multiply(self, x: Operand) -> Tensor:
        if fused := self._fused(x):
            return fused.multiply(x, self._matrix, self._bias)
        if (plain := self._plain(x)) is not None:
            return F.linear(apply(x), plain, self._bias)
        if self._in_fp8_cublas and len(x.values) >= _ROWS_SCALED_BY_CUBLAS:
            values, row_scales = elementwise.prepare(x, self._matrix)
            assert row_scales is not None
            scales = row_scales[:, None], self._matrix.tensors[1]
            return self._in_cublas(values, scales, self._bias, x.values.dtype)
        return elementwise.finish(self._unscaled(x), x.values.dtype)

    def gated(self, x: Operand, gate: Gate) -> Operand:
        if fused := self._fused(x):
            return Operand(fused.multiply(x, self._matrix, self._bias, gate=gate))
        if gated_fp8.takes(x, self._matrix):
            return Operand(gated_fp8.gated(x, self._matrix, self._bias, gate))
        if self._in_fp8_cublas:
            product = self._unscaled(x)
            return elementwise.UnscaledOperand(product.values[0], gate=gate, product=product)
        return Operand(self.multiply(x), gate=gate)

    def add_to(self, residual: Tensor, x: Operand, gain: float = 1.0) -> None:
        if fused := self._fused(x):
            fused.add_to(residual, x, self._matrix, self._bias, gain)
        elif (plain := self._plain(x)) is None:
            elementwise.add_finished(residual, self._unscaled(x), gain)
        elif self._bias is None:
            residual.addmm_(apply(x), plain.T, alpha=gain)
        else:
            residual.add_(F.linear(apply(x), plain, self._bias), alpha=gain)

    def _fused(self, x: Operand) -> _Fused | None:
        return next((each for each in _FUSED if each.takes(x, self._matrix)), None)

    def _plain(self, x: Operand) -> Tensor | None:
        """The matrix in 16 bits, if that is the fastest way for so many rows."""
        matrix = self._matrix
        if matrix.format.kind == "plain":
            return matrix.codes
        # With inputs in FP8 too, tiles keep up for longer.
        most_rows = tiles.MOST_ROWS_UNWIDENED * (2 if matrix.fp8_inputs else 1)
        if not self._in_fp8_cublas and len(x.values) > most_rows:
            return formats.widen(matrix, x.values.dtype).codes
        return None

    def _in_cublas(
        self, values: Tensor, scales: tuple[Any, Any], bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        operands = values.view(FP8), self._matrix.codes.view(FP8).T
        return torch._scaled_mm(*operands, *scales, bias, out_dtype=dtype, use_fast_accum=True)

    def _unscaled(self, x: Operand) -> Unscaled:
        matrix, form = self._matrix, self._matrix.format
        values, row_scales = elementwise.prepare(x, matrix)
        if self._in_fp8_cublas:
            # cuBLAS is fastest with one scale, so the next kernel applies the real ones.
            product = self._in_cublas(values, (self._one, self._one), None, x.values.dtype)
            return Unscaled(product[None], row_scales, matrix.tensors[1], self._bias)
        rows, tiling = len(values), tiles.choose_tiling(len(values), form)
        columns, steps = (
            triton.cdiv(form.height, tiling.outputs),
            triton.cdiv(form.inputs, tiling.depth),
        )
        programs = _PROGRAMS * _ROWS_FOR_ALL_PROGRAMS // max(rows, _ROWS_FOR_ALL_PROGRAMS)
        splits = programs // (columns * triton.cdiv(rows, tiling.rows)) or 1
        steps_per_split = max(triton.cdiv(steps, splits), _LEAST_STEPS_PER_SPLIT)
        splits = triton.cdiv(steps, steps_per_split)
        dtype = torch.float32 if splits > 1 else x.values.dtype
        product = values.new_empty(splits, rows, form.height, dtype=dtype)
        _multiply[(columns, triton.cdiv(rows, tiling.rows), splits)](
            values,
            *matrix.tensors,
            product,
            rows,
            form,
            steps_per_split,
            *tiling[:3],
            tiling.stages,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=overlap.SUPPORTED,
        )
        return Unscaled(product, row_scales, None, self._bias)
