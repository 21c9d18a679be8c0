"""Any other decoder runs through transformers: with our paged attention, or else its own cache."""

import inspect
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedModel

from tokentide.engine.kernels import Kernels
from tokentide.engine.models.paged import PagedModel
from tokentide.engine.models.pretrained import build_module, load_module
from tokentide.engine.models.protocol import Model
from tokentide.engine.models.unpaged import UnpagedModel
from tokentide.errors import SetupError
from tokentide.model_files import check_weights
from tokentide.settings.fields import Settings

_log = logging.getLogger(__name__)

# Any other kind keeps a state, or picks among its keys in a way that a short text would not show.
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# transformers lists these among the decoders, but they fail the comparison at the start.
_NO_DECODERS = {
    "cpmant": "its prompt's tokens see those after them",
    "prophetnet": "its head reads streams of its own beside the hidden states",
}


def load_generic(folder: Path, config: Any, settings: Settings, kernels: Kernels) -> Model:
    """On the meta device, the model cannot be run, and so is not checked. Raises `SetupError`."""
    if settings.kv_cache_dtype == "fp8":
        raise SetupError(
            f"kv_cache_dtype fp8 is only for the fused families, and {settings.model} "
            f"({config.model_type}) is none of them; leave that setting out"
        )
    if settings.load_format != "dummy":
        check_weights(folder)
    try:
        _check_causal(build_module(config, settings, kernels.dtype, torch.device("meta")))
        module = load_module(folder, config, settings, kernels)
        return _try_paged(module, kernels) or UnpagedModel(module, kernels, settings.max_seq_len)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Whatever the model's own code raises, the remedy is the same.
        cause = str(error).strip().split("\n")[0]
        if isinstance(error, KeyError):  # As for an activation or a kind of rope.
            cause = f"transformers does not know {cause}"
        raise SetupError(
            f"the built-in engine cannot run {settings.model} ({config.model_type}): {cause}; "
            "use TensorRT-LLM, or a family that docs/models.md lists"
        ) from error


def _check_causal(module: Any) -> None:
    if reason := _NO_DECODERS.get(module.config.model_type):
        raise ValueError(reason)
    causal = [part.is_causal for part in module.modules() if hasattr(part, "is_causal")]
    # Older models say so only in their configs, each in its own way.
    stated = vars(module.config)
    is_encoder = type(module.config) in MODEL_FOR_MASKED_LM_MAPPING and not (
        stated.get("is_decoder") or stated.get("causal")
    )
    says_so = stated.get("causal") is False or stated.get("attn_type") == "bi"
    if (causal and not any(causal)) or is_encoder or says_so:
        raise ValueError("its tokens see those after them, so it cannot continue a text")


def _try_paged(module: Any, kernels: Kernels) -> PagedModel | None:
    layer_types = getattr(module.config.get_text_config(), "layer_types", None) or ()
    keeps_state = getattr(module, "_is_stateful", False) or set(layer_types) - _PLAIN_LAYERS
    # Rows of many sequences share a pass, so each must be told its position.
    takes_positions = any(
        "position_ids" in inspect.signature(part.forward).parameters
        for part in module.modules()
        if isinstance(part, PreTrainedModel)
    )
    if keeps_state or not takes_positions or not module._can_set_attn_implementation():
        return None
    own_attention = module.config._attn_implementation
    try:
        return PagedModel(module, kernels)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The model's own code may raise anything.
        _log.warning("paged attention does not suit %s: %s", module.config.model_type, error)
        module.set_attn_implementation(own_attention)
        return None
