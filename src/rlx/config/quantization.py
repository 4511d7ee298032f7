"""This module tells by its config.json whether rlx can turn a quantised checkpoint into plain weights."""

from typing import Any

_METHODS = ("fp8", "mxfp4")


def quantization_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in the values of a config.json. They are empty for a plain model."""
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def quantization_problem(name: str, config: dict[str, Any]) -> str | None:
    settings = quantization_of(config)
    if not settings or settings.get("quant_method") in _METHODS:
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # old files name no method
    method = settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "an unnamed method")
    return (
        f"{name} is quantised with {method}, and rlx dequantises only the methods {' and '.join(_METHODS)}. "
        "Name the model that it was quantised from."
    )
