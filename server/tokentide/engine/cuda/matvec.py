"""Launches products of a matrix and one row."""

from typing import NamedTuple

import triton
from torch import Tensor

from tokentide.engine.cuda import matvec_kernel, overlap
from tokentide.engine.cuda.elementwise import apply
from tokentide.engine.cuda.formats import DeviceMatrix
from tokentide.engine.kernels import Gate, Operand


class _Tiling(NamedTuple):
    rows: int
    most_threads: int
    ahead: int
    most_registers: int | None = None
    """Fewer let more programs run at once."""


# For a short matrix, and a tall one. Swept on an H200.
_TILINGS = {
    "plain": [_Tiling(4, 256, 3), _Tiling(4, 256, 1)],
    "fp8": [_Tiling(4, 256, 3), _Tiling(4, 128, 3)],
    "int4": [_Tiling(8, 256, 1), _Tiling(16, 64, 0, most_registers=128)],
    "mxfp4": [_Tiling(8, 128, 0), _Tiling(8, 128, 0)],
}
_TALL = 8192


class Choices(NamedTuple):
    """The experts that each row goes to, and their weights. Both are [row, choice]."""

    experts: Tensor
    shares: Tensor


def takes(x: Operand, matrix: DeviceMatrix) -> bool:
    return len(x.values) == 1


def multiply(
    x: Operand,
    matrix: DeviceMatrix,
    bias: Tensor | None,
    *,
    gate: Gate | None = None,
    experts: Tensor | None = None,
) -> Tensor:
    """With `experts`, one row for each of those, whose matrices are stacked in `matrix`."""
    count = 1 if experts is None else experts.numel()
    out = x.values.new_empty(count, matrix.format.height // (2 if gate else 1))
    _launch(x, matrix, bias, out, gate=gate, experts=experts)
    return out


def add_to(
    residual: Tensor,
    x: Operand,
    matrix: DeviceMatrix,
    bias: Tensor | None,
    gain: float,
    choices: Choices | None = None,
) -> None:
    """With `choices`, `x` has a row for each."""
    experts, shares = choices or (None, None)
    _launch(x, matrix, bias, residual, gain=gain, experts=experts, shares=shares)


def _launch(
    x: Operand,
    matrix: DeviceMatrix,
    bias: Tensor | None,
    out: Tensor,
    *,
    gate: Gate | None = None,
    gain: float | None = None,
    experts: Tensor | None = None,
    shares: Tensor | None = None,
) -> None:
    values, norm = (apply(x), None) if x.gate else (x.values, x.norm)
    form = matrix.format
    rows, most_threads, ahead, most_registers = _TILINGS[form.kind][form.height * len(out) >= _TALL]
    runs = triton.next_power_of_2(triton.cdiv(form.width, matvec_kernel.RUN.value))
    threads = min(most_threads, runs)
    matvec_kernel.multiply[(triton.cdiv(form.height, rows), len(out))](
        values,
        *matrix.tensors,
        bias,
        norm.weight if norm else None,
        experts,
        shares,
        out,
        form,
        norm.eps if norm else 0.0,
        gate,
        gain,
        len(values),
        rows,
        threads,
        ahead,
        num_warps=max(1, threads // 32),
        maxnreg=most_registers,
        launch_pdl=overlap.SUPPORTED,
    )
