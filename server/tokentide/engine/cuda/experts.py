"""Launches the kernels of a mixture of experts."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from tokentide.engine.cuda import expert_kernels, formats, matvec, overlap, tiles
from tokentide.engine.cuda.elementwise import prepare
from tokentide.engine.cuda.formats import DeviceMatrix
from tokentide.engine.cuda.matvec import Choices
from tokentide.engine.kernels import Gate, Operand, Routing

_COMBINE_BLOCK = 1024


class BiasedMatrix(NamedTuple):
    matrix: DeviceMatrix
    bias: Tensor | None


class CudaExperts:
    def __init__(
        self, gate_up: BiasedMatrix, down: BiasedMatrix, gate: Gate, routing: Routing
    ) -> None:
        self._gate_up, self._down = gate_up, down
        self._gate = gate
        self._routing = routing
        self._num_experts = len(down.matrix.codes)
        self._experts_block = triton.next_power_of_2(self._num_experts)
        self._counts = down.matrix.codes.new_zeros(self._num_experts, dtype=torch.int32)

    def add_to(self, residual: Tensor, x: Operand, logits: Tensor, gain: float = 1.0) -> None:
        rows, width = residual.shape
        if rows == 1:
            choices = self._route(logits, None)
            inner = matvec.multiply(x, *self._gate_up, gate=self._gate, experts=choices.experts)
            matvec.add_to(residual, Operand(inner), *self._down, gain, choices)
            return
        members = self._counts.new_empty(self._num_experts, rows)
        choices = self._route(logits, members)
        inner = self._multiply(x, *self._gate_up, members, self._gate)
        results = self._multiply(Operand(inner), *self._down, members, None)
        expert_kernels.combine[(rows, triton.cdiv(width, _COMBINE_BLOCK))](
            results,
            choices.shares,
            self._counts,
            residual,
            gain,
            self._num_experts,
            self._routing.count,
            width,
            self._experts_block,
            _COMBINE_BLOCK,
            launch_pdl=overlap.SUPPORTED,
        )

    def _route(self, logits: Tensor, members: Tensor | None) -> Choices:
        routing, rows = self._routing, len(logits)
        choices = Choices(
            self._counts.new_empty(rows, routing.count),
            logits.new_empty(rows, routing.count, dtype=torch.float32),
        )
        expert_kernels.route[(rows,)](
            logits,
            routing.gains,
            *choices,
            None if members is None else self._counts,
            members,
            rows,
            routing.among_all,
            self._num_experts,
            routing.count,
            self._experts_block,
            triton.next_power_of_2(routing.count),
            num_warps=1,
            launch_pdl=overlap.SUPPORTED,
        )
        return choices

    def _multiply(
        self,
        x: Operand,
        matrix: DeviceMatrix,
        bias: Tensor | None,
        members: Tensor,
        gate: Gate | None,
    ) -> Tensor:
        (experts, rows), height = members.shape, matrix.format.height
        pairs = rows * self._routing.count
        is_slow = matrix.format.kind != "plain" and not matrix.fp8_inputs
        if is_slow and pairs / experts > tiles.MOST_ROWS_UNWIDENED:
            matrix = formats.widen(matrix, x.values.dtype)
        tiling = tiles.choose_tiling(pairs / experts, matrix.format)
        most_tiles = min(pairs, (pairs + experts * (tiling.rows - 1)) // tiling.rows)
        out = x.values.new_empty(pairs, height // 2 if gate else height)
        expert_kernels.multiply[(most_tiles * triton.cdiv(height, tiling.outputs),)](
            *prepare(x, matrix),
            *matrix.tensors,
            bias,
            self._counts,
            members,
            out,
            rows,
            gate,
            pairs // len(x.values),
            experts,
            matrix.format,
            self._experts_block,
            *tiling[:3],
            tiling.stages,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=overlap.SUPPORTED,
        )
        return out
