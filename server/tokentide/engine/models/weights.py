"""Sources of weights: safetensors files, or random numbers."""

from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokentide.engine.kernels import Kernels
from tokentide.errors import SetupError
from tokentide.model_files import read_json


class Weights(Protocol):
    def __contains__(self, name: str) -> bool:
        """Whether a file stores it."""

    def read(self, name: str, *shape: int) -> Tensor:
        """The named tensor, on the engine's device and in its type."""


class CheckpointWeights:
    def __init__(self, folder: Path, kernels: Kernels) -> None:
        self._folder = folder
        self._kernels = kernels
        self._files: dict[str, Any] = {}
        index = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
        # In transformers' order. Beside a whole file there may be variants, or an earlier index.
        paths = {*folder.glob("model.safetensors")} or {folder / name for name in index.values()}
        for path in paths or folder.glob("*.safetensors"):
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read {path} ({error}); download it again") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise SetupError(f"the weights in {self._folder} lack {name}")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.itemsize < 2 or not tensor.is_floating_point():
            raise SetupError(
                f"{name} in {self._folder} is quantized ({tensor.dtype}), which the built-in "
                "engine cannot run; use an unquantized checkpoint, or TensorRT-LLM"
            )
        if tensor.shape != shape:
            raise SetupError(
                f"{name} in {self._folder} has shape {tuple(tensor.shape)}, "
                f"but config.json implies {shape}"
            )
        return tensor.to(self._kernels.device, self._kernels.dtype)


class RandomWeights:
    """The same in every process, so that pooled executors agree."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._generator = torch.Generator(kernels.device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self._kernels.dtype, device=self._kernels.device)
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        return tensor.normal_(mean, 0.02, generator=self._generator)
