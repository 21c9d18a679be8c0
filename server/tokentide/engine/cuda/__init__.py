"""The engine's operations on an NVIDIA GPU, in bf16, with kernels in the Triton kernel language."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokentide.engine.cuda import draw, elementwise, matvec
from tokentide.engine.cuda.attention import CudaAttention
from tokentide.engine.kernels import Attention, DrawOptions, Norm
from tokentide.engine.kv_cache import KVCache


class CudaKernels:
    """One row is bound by reading the weights and by launches, so it gets fused products.

    More rows go to cuBLAS.
    """

    tokens_per_block = 64

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> None:
        self.device = device
        self.dtype = dtype

    def attention(self, cache: KVCache) -> Attention:
        return CudaAttention(cache)

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def normed_linear(
        self, x: Tensor, norm: Norm, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        if len(x) == 1:
            return matvec.multiply(x, weight, norm=norm, addend=bias)
        return F.linear(elementwise.rms_norm(x, norm), weight, bias)

    def normed_swiglu(self, x: Tensor, norm: Norm, gate_up: Tensor) -> Tensor:
        if len(x) == 1:
            return matvec.multiply(x, gate_up, norm=norm, gated=True)
        return elementwise.swiglu(self.normed_linear(x, norm, gate_up))

    def add_linear(self, residual: Tensor, x: Tensor, weight: Tensor) -> None:
        if len(x) == 1:
            matvec.multiply(x, weight, addend=residual, out=residual)
        else:
            residual.addmm_(x, weight.T)

    def draw(self, logits: Tensor, options: DrawOptions | None) -> Tensor:
        return draw.draw(logits, options)
