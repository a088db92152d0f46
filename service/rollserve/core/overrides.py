"""Applies `hf_overrides` to a model's config as the user means them."""

from typing import Any

_ROPE = "rope_parameters"


def override(config: Any, values: dict[str, Any], inner: bool = False) -> None:
    """As in vLLM, a dict is merged only within an inner config. But RoPE's always is, or adding
    YaRN would reset its theta, and in a model with a tower it is the text model's."""
    for name, value in values.items():
        if name in ("rope_scaling", "rope_theta", _ROPE) and value is not None:
            given = {name: value} if name == "rope_theta" else value
            text = config.get_text_config()
            renamed = {"rope_type" if key == "type" else key: each for key, each in given.items()}
            setattr(text, _ROPE, (getattr(text, _ROPE, None) or {}) | renamed)
        elif isinstance(value, dict) and hasattr(known := getattr(config, name, None), "to_dict"):
            override(known, value, inner=True)
        elif inner and isinstance(value, dict) and isinstance(known, dict):
            setattr(config, name, known | value)
        else:
            setattr(config, name, value)
