"""The engine's operations in plain PyTorch, in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokentide.engine.cpu import matrix
from tokentide.engine.cpu.attention import CpuAttention
from tokentide.engine.cpu.draw import draw
from tokentide.engine.kernels import Attention, DrawOptions, Matrix, Norm
from tokentide.engine.kv_cache import KVCache


class CpuKernels:
    device = torch.device("cpu")
    dtype = torch.float32
    tokens_per_block = 16

    def attention(self, cache: KVCache) -> Attention:
        return CpuAttention(cache)

    def pack(self, weight: Tensor) -> Matrix:
        return matrix.pack(weight)

    def normed_linear(
        self, x: Tensor, norm: Norm, weight: Matrix, bias: Tensor | None = None
    ) -> Tensor:
        product: Tensor = weight.multiply(F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps))
        return product if bias is None else product.add_(bias)

    def normed_swiglu(self, x: Tensor, norm: Norm, gate_up: Matrix) -> Tensor:
        gate, up = self.normed_linear(x, norm, gate_up).chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    def add_linear(self, residual: Tensor, x: Tensor, weight: Matrix) -> None:
        residual += weight.multiply(x)

    def draw(self, logits: Tensor, options: DrawOptions | None) -> Tensor:
        return torch.from_numpy(draw(logits.numpy(), options))
