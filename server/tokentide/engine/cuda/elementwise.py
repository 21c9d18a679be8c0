"""Kernels that read each row once, between products: norms, gates, scales and rounding to FP8."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokentide.engine.cuda import card, formats, overlap
from tokentide.engine.cuda.formats import DeviceMatrix
from tokentide.engine.kernels import Norm, Operand
from tokentide.engine.matrices import FP8_MAX

_BLOCK = 2048
_STAYING_BLOCK = 16384
_FP8_MAX = tl.constexpr(FP8_MAX)


class Unscaled(NamedTuple):
    """A product whose parts must still be summed, scaled and given their bias."""

    values: Tensor
    """[part, row, output]."""
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None
    bias: Tensor | None = None


@dataclass(slots=True, kw_only=True)
class UnscaledOperand(Operand):
    product: Unscaled


@triton.jit
def join(first: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """What a `Gate` makes of two halves, in float32."""
    if GATE.kind == "clamped":
        first = tl.minimum(first, GATE.limit)
        up = tl.minimum(tl.maximum(up, -GATE.limit), GATE.limit) + 1
        logit = GATE.slope * first
    elif GATE.kind == "gelu":
        logit = 1.5957691216057308 * first * (1 + 0.044715 * first * first)
    else:
        logit = first
    return tl.fdiv(first * up, 1 + tl.exp2(logit * -1.4426950408889634))


@triton.jit
def _load_factors(
    column_scales: tl.tensor, bias: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    scales = 1.0 if column_scales is None else tl.load(column_scales + columns, inside, other=0)
    return scales, -0.0 if bias is None else tl.load(bias + columns, inside, other=0)


@triton.jit
def _load_scaled(
    sources: tl.tensor, inside: tl.tensor, row_scale: tl.tensor, factors: tl.tensor
) -> tl.tensor:
    return tl.load(sources, inside, other=0).to(tl.float32) * row_scale * factors[0] + factors[1]


@triton.jit(do_not_specialize=["num_rows"])
def _apply(
    x: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    fixed_scale: tl.tensor,
    num_rows: tl.tensor,
    EPS: tl.constexpr,
    GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """With `out_scales`, the result is in FP8. That and a norm need a whole row in one program."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if norm_weight is not None:
        weights = tl.load(norm_weight + columns, inside, other=0)
    factors = _load_factors(column_scales, bias, columns, inside)
    if GATE is not None:
        up_factors = _load_factors(column_scales, bias, columns + WIDTH, inside)
    overlap.await_inputs()
    for row in tl.range(tl.program_id(0), num_rows, tl.num_programs(0), num_stages=STAGES):
        start = tl.cast(row, tl.int64) * WIDTH
        sources = x + start * (1 if GATE is None else 2) + columns
        row_scale = 1.0 if row_scales is None else tl.load(row_scales + row)
        values = _load_scaled(sources, inside, row_scale, factors)
        if GATE is not None:
            values = join(
                values, _load_scaled(sources + WIDTH, inside, row_scale, up_factors), GATE
            )
        if norm_weight is not None:
            values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS) * weights
        if out_scales is not None:
            scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / _FP8_MAX
            scale = tl.where(fixed_scale > 0, fixed_scale, scale)
            tl.store(out_scales + row, scale)
            values = formats.to_fp8(values * (1 / scale))
        tl.store(out + start + columns, values, inside)


@triton.jit
def _finish(
    x: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    GAIN: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With a GAIN, the result is added to `out`."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, num_rows = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.num_programs(0) // BLOCKS
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    overlap.await_inputs()
    row_scale = 1.0 if row_scales is None else tl.load(row_scales + row)
    factors = _load_factors(column_scales, bias, columns, inside)
    values = _load_scaled(x + row * WIDTH + columns, inside, row_scale, factors)
    for part in tl.static_range(1, PARTS):
        start = x + (part * num_rows + row) * WIDTH
        values += _load_scaled(start + columns, inside, row_scale, (factors[0], 0.0))
    if GAIN is not None:
        values = tl.load(out + row * WIDTH + columns, inside).to(tl.float32) + GAIN * values
    tl.store(out + row * WIDTH + columns, values, inside)


@triton.jit
def _add_normed(
    x: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    residual: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    weights = tl.load(weight + columns, inside)
    overlap.await_inputs()
    values = tl.load(x + places, inside, other=0).to(tl.float32)
    result = tl.load(residual + places, inside).to(tl.float32)
    result += values * tl.rsqrt(tl.sum(values * values) / WIDTH + EPS) * weights
    if gain is not None:
        result *= tl.load(gain)
    tl.store(residual + places, result, inside)


def apply(x: Operand) -> Tensor:
    if x.applied is None:
        x.applied = _launch_apply(x, None, 0.0) if x.norm or x.gate else x.values
    return x.applied


def prepare(x: Operand, matrix: DeviceMatrix) -> tuple[Tensor, Tensor | None]:
    """The input as the matrix takes it: in FP8 with a scale for each row, or else as it is."""
    if not matrix.fp8_inputs:
        return apply(x), None
    if x.applied is not None:
        x = Operand(x.applied)
    scales = x.values.new_empty(len(x.values), dtype=torch.float32)
    return _launch_apply(x, scales, matrix.input_scale), scales


def finish(product: Unscaled, dtype: torch.dtype) -> Tensor:
    out = product.values.new_empty(product.values.shape[1:], dtype=dtype)
    add_finished(out, product, None)
    return out


def add_finished(residual: Tensor, product: Unscaled, gain: float | None) -> None:
    parts, rows, width = product.values.shape
    block = _BLOCK if parts == 1 else _BLOCK // 8  # Only a product of few rows has parts.
    _finish[(rows * triton.cdiv(width, block),)](
        *product, residual, gain, parts, width, block, launch_pdl=overlap.SUPPORTED
    )


def add_normed(residual: Tensor, x: Tensor, norm: Norm, gain: Tensor | None) -> None:
    rows, width = x.shape
    sizes = width, triton.next_power_of_2(width)
    _add_normed[(rows,)](
        x, norm.weight, gain, residual, norm.eps, *sizes, num_warps=8, launch_pdl=overlap.SUPPORTED
    )


def _launch_apply(x: Operand, out_scales: Tensor | None, fixed_scale: float) -> Tensor:
    rows, width = len(x.values), x.values.shape[1] // (2 if x.gate else 1)
    out = x.values.new_empty(rows, width, dtype=None if out_scales is None else torch.uint8)
    block = triton.next_power_of_2(width) if x.norm or out_scales is not None else _BLOCK
    # So wide a row fills a multiprocessor. Its program stays, and loads a row ahead.
    stays = overlap.SUPPORTED and block == _STAYING_BLOCK
    _apply[(min(rows, card.MULTIPROCESSORS) if stays else rows, triton.cdiv(width, block))](
        *(x.product if isinstance(x, UnscaledOperand) else Unscaled(x.values)),
        x.norm.weight if x.norm else None,
        out,
        out_scales,
        fixed_scale,
        rows,
        x.norm.eps if x.norm else 0.0,
        x.gate,
        width,
        block,
        3 if stays else 1,
        num_warps=min(16, max(1, block // 512)),
        launch_pdl=overlap.SUPPORTED,
    )
    return out
