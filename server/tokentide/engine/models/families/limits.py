"""Numbers that transformers lets into a config, but that no decoder can be built from."""

from typing import Any

from tokentide.engine.models.rotary import rope_settings
from tokentide.errors import SetupError

_POSITIVE = ("num_hidden_layers", "logits_scaling", "factor", "rope_theta")


def check_limits(config: Any, model: str) -> None:
    """Raises `SetupError`."""
    text = config.get_text_config()
    values = {"rope_theta": None} | text.to_dict() | rope_settings(text)

    def refusal(name: str, limit: str) -> SetupError:
        return SetupError(f"{name} in the config of {model} must be {limit}, got {values[name]}")

    if values["rope_theta"] is None:
        raise refusal("rope_theta", "a number")
    for name in _POSITIVE:
        if values.get(name) is not None and values[name] <= 0:
            raise refusal(name, "above 0")
    if (values.get("sliding_window") or 0) < 0:
        raise refusal("sliding_window", "above 0, or null")
    if set(values.get("layer_types") or ()) == {"linear_attention"}:
        raise refusal("layer_types", "a list with at least one full_attention")
    experts = values.get("num_local_experts") or values.get("num_experts")
    for name in ("num_experts_per_tok", "top_k_experts"):
        if experts and (values.get(name) or 0) > experts:
            raise refusal(name, f"at most the number of experts ({experts})")
