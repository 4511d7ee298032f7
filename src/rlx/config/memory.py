"""A rough figure for the memory that a run's weights and optimizer take on each GPU, without loading the model."""

import re
from pathlib import Path

from rlx.config.layout import Layout
from rlx.config.schema import Config


def memory_estimate(config: Config, layout: Layout) -> str:
    if not (size := _parameters(config.model.name)):
        return "unknown, since the model is not on the disk and its name tells no size"
    policy, ranks = config.policy, len(layout.ranks)
    training = size * policy.bytes_per_parameter(ranks, trained=not config.model.lora.rank)
    training += size * policy.bytes_per_parameter(ranks, trained=False) * bool(config.algorithm.kl_coef)
    engine = size * (4 if config.model.dtype == "float32" else 2) / config.generation.tensor_parallel
    return (
        f"about {training / 1e9:.1f} GB a training GPU and {engine / 1e9:.1f} GB a generating GPU for "
        f"{size / 1e9:.3g}B parameters, before activations and the cache"
    )


def _parameters(name: str) -> float | None:
    folder = Path(name)
    if stored := sum(path.stat().st_size for path in folder.glob("*.safetensors")):
        dtype = re.search(r'dtype": "\D+(\d+)', (folder / "config.json").read_text(errors="replace"))
        return 8 * stored / (int(dtype[1]) if dtype else 16)
    if match := re.search(r"(?<![a-z\d.])(?:(\d+)x)?(\d+(?:\.\d+)?)([bm])(?![a-z])", folder.name.lower()):
        return int(match[1] or 1) * float(match[2]) * {"b": 1e9, "m": 1e6}[match[3]]
    return None
