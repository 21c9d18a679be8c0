"""Without a GPU the kernels run in Triton's interpreter, in float32, and the other tests skip."""

import pytest
import torch


@pytest.fixture(scope="session")
def kernels():
    from tokentide.engine.cuda import CudaKernels

    if torch.cuda.is_available():
        return CudaKernels(torch.device("cuda", 0))
    return CudaKernels(torch.device("cpu"), torch.float32)
