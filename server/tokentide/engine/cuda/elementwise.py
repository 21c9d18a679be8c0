"""Kernels that read each row once: RMS norm and SwiGLU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokentide.engine.cuda import overlap
from tokentide.engine.kernels import Norm

_SWIGLU_BLOCK = 2048


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weights = tl.load(weight + columns, inside).to(tl.float32)
    overlap.await_inputs()
    values = tl.load(x + start + columns, inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + EPS)
    tl.store(out + start + columns, values * scale * weights, inside)


@triton.jit
def _swiglu(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    blocks_per_row: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks_per_row).to(tl.int64)
    columns = tl.program_id(0) % blocks_per_row * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    overlap.await_inputs()
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _rms_norm[(rows,)](
        x, norm.weight, out, norm.eps, width, block, num_warps=8, launch_pdl=overlap.SUPPORTED
    )
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = (rows * triton.cdiv(width, _SWIGLU_BLOCK),)
    _swiglu[grid](gate_up, out, width, _SWIGLU_BLOCK, launch_pdl=overlap.SUPPORTED)
    return out
