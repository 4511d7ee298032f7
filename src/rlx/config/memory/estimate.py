"""A rough figure for the memory that a run's weights and optimizer take on each GPU, without loading the model."""

import re
from pathlib import Path

from rlx.config.algorithms import PpoConfig
from rlx.config.layout import Layout
from rlx.config.schema import Config


def memory_estimate(config: Config, layout: Layout) -> str:
    if not (size := _parameters(config.model.name)):
        return "unknown, since the model is not on the disk and its name tells no size"
    policy, ranks = config.policy, max(len(layout.ranks), 1)
    training = size * policy.bytes_per_parameter(ranks, trained=not config.model.lora.rank)
    training += size * policy.bytes_per_parameter(ranks, trained=False) * config.algorithm.frozen_models
    training += size * policy.bytes_per_parameter(ranks, trained=True) * isinstance(config.algorithm, PpoConfig)
    engine = size * (4 if config.model.dtype == "float32" else 2) / config.generation.tensor_parallel
    parts = [f"{training / 1e9:.1f} GB a training GPU"] * config.algorithm.trains
    parts += [f"{engine / 1e9:.1f} GB a generating GPU"] * config.algorithm.samples
    return f"about {' and '.join(parts)} for {size / 1e9:.3g}B parameters, before activations and the cache"


def _parameters(name: str) -> float | None:
    folder = Path(name)
    if stored := sum(path.stat().st_size for path in folder.glob("*.safetensors")):
        dtype = re.search(r'dtype": "\D+(\d+)', (folder / "config.json").read_text(errors="replace"))
        return 8 * stored / (int(dtype[1]) if dtype else 16)
    if match := re.search(r"(?<![a-z\d.])(?:(\d+)x)?(\d+(?:\.\d+)?)([bm])(?![a-z])", folder.name.lower()):
        return int(match[1] or 1) * float(match[2]) * {"b": 1e9, "m": 1e6}[match[3]]
    return None
