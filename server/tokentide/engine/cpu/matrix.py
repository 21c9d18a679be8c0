"""Weight matrices for float32 products.

Decoding on a CPU waits for memory. Most checkpoints have 16-bit weights, and widening them in
registers instead of at load time halves what a step reads, with the same float32 arithmetic.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Relative to the largest weight; 256 times finer than float32's own rounding of it.
_NEGLIGIBLE = 2.0**-32
_HALF_EXPONENT = 15


class FloatMatrix:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self._weight)


class HalfMatrix:
    def __init__(self, scaled: Tensor, scale: float) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(scaled, None)
        self._scale = torch.tensor(scale)

    def multiply(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.quantized.linear_dynamic_fp16(x * self._scale, self._packed)
        return product


def pack(weight: Tensor) -> FloatMatrix | HalfMatrix:
    """In 16 bits where that loses nothing, and where torch has FBGEMM's kernels (x86)."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return FloatMatrix(weight)
    # A power of two moves bfloat16's wider range of exponents into float16's.
    scale = 2.0 ** (math.frexp(weight.abs().max())[1] - _HALF_EXPONENT)
    scaled = weight / scale
    if (scaled - scaled.half()).abs_().max() <= _NEGLIGIBLE * 2**_HALF_EXPONENT:
        return HalfMatrix(scaled, scale)
    return FloatMatrix(weight)
