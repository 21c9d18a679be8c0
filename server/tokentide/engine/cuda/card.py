"""What kind of GPU this process has. Without one, kernels run in Triton's interpreter."""

import torch

CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
IS_HOPPER = CAPABILITY == (9, 0)
MULTIPROCESSORS = (
    torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 0
)
