"""How Megatron runs a mixture of experts, with TransformerEngine and without it."""

import functools
import logging
from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils

log = logging.getLogger(__name__)


def prepare_experts(device: torch.device, transformer_engine: bool) -> dict[str, Any]:
    """Makes Megatron's routers usable in this process, and returns the settings of the fastest experts at hand."""
    # Without TransformerEngine, megatron-core 0.16 leaves this name undefined, and each router's first call reads it.
    vars(moe_utils).setdefault("te_general_gemm", None)
    if device.type == "cuda" and not transformer_engine:
        _warn_once()
    return {"moe_grouped_gemm": transformer_engine, "moe_permute_fusion": transformer_engine}


@functools.cache
def _warn_once() -> None:
    log.warning(
        "transformer-engine is not installed, so Megatron runs each layer's experts one after another, which is much "
        "slower than its grouped GEMM. Install transformer-engine[pytorch] into rlx's virtualenv."
    )
