import pytest
import torch

from tokentide.engine.cpu import matrix


@pytest.mark.parametrize("size", [1e-9, 0.02, 1e6])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_products_keep_float32_precision(stored, size):
    torch.manual_seed(0)
    weight, x = (torch.randn(70, 300) * size).to(stored).float(), torch.randn(5, 300)
    packed = matrix.pack(weight)
    expected = x.double() @ weight.double().T
    assert (packed.multiply(x) - expected).norm() < 1e-6 * expected.norm()
    has_kernels = torch.backends.quantized.engine == "x86"
    assert isinstance(packed, matrix.HalfMatrix) == (has_kernels and stored == torch.bfloat16)
