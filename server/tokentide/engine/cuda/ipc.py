"""Shares GPU memory between processes.

This calls the driver itself: torch's own sharing keeps reference counts in /dev/shm files, which
a killed process leaves behind.
"""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

_HANDLE_BYTES = 64


def export_memory(tensor: Tensor) -> tuple[bytes, int]:
    """The handle of the allocation that holds the tensor, and the tensor's offset in it."""
    base, _ = _checked(driver.cuMemGetAddressRange(tensor.data_ptr()))
    (handle,) = _checked(driver.cuIpcGetMemHandle(base))
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), tensor.data_ptr() - int(base)


def import_memory(handle: bytes, offset: int, num_bytes: int) -> tuple[Tensor, Callable[[], None]]:
    """Another process's memory as bytes, and the function that unmaps it."""
    native = driver.CUipcMemHandle()
    ctypes.memmove(native.getPtr(), handle, _HANDLE_BYTES)
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    (base,) = _checked(driver.cuIpcOpenMemHandle(native, flags))
    interface = {
        "shape": (num_bytes,),
        "typestr": "|u1",
        "data": (int(base) + offset, False),
        "version": 2,
    }
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
    return memory, lambda: driver.cuIpcCloseMemHandle(base)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA IPC failed with {result[0].name}")
    return result[1:]
