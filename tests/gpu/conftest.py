"""Without a GPU the kernels run in Triton's interpreter, in float32, and the other tests skip."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def kernels():
    from tokentide.engine.cuda import CudaKernels

    if torch.cuda.is_available():
        return CudaKernels(torch.device("cuda", 0))
    return CudaKernels(torch.device("cpu"), torch.float32)
