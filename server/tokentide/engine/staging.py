"""Copies between host and device that never make the host wait."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def stage(values: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that the device can read later. From pageable memory a copy would block."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return stage(values, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Valid only after a `Fence` made later has been waited for."""
    return tensor.to("cpu", non_blocking=True)


class Fence:
    """Marks the work launched so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
