"""This module sizes the weight sync's buckets, and counts the memory that they and the baselines of deltas take."""

from collections import Counter

from rlx.config.layout import Layout
from rlx.config.schema import Config

CPU_BUCKET_BYTES = 256 * 2**20
_SMALLEST_BUCKET_BYTES, _LARGEST_BUCKET_BYTES = 64 * 2**20, 2 * 2**30
_ON_SENDER = 3  # buckets: the one on its way, and the next both as gathered and as packed
_ON_COLOCATED_ENGINE = 1  # the copy that its loader is given
ON_SEPARATE_ENGINE = 2  # one that it loads, and the next that arrives


def bucket_bytes(free: float, total: float) -> int:
    """Return the size of a bucket for a GPU with so many bytes. Larger buckets take fewer round trips.

    The buckets of a sender and an engine take at most half of what is free on a GPU that they share. An engine with
    GPUs of its own has only the part of them that its weights and cache leave.
    """
    fitting = free / 2 / (_ON_SENDER + _ON_COLOCATED_ENGINE)
    return int(max(min(fitting, total / 64, _LARGEST_BUCKET_BYTES), _SMALLEST_BUCKET_BYTES))


def planned_bucket(config: Config, model_bytes: int, free: float, total: float) -> int:
    """Return the most that a bucket will hold, apart from a larger tensor that goes alone."""
    stated = config.cluster.sync_bucket_mb
    return min(int(stated * 2**20) if stated else bucket_bytes(free, total), model_bytes)


def in_transit(layout: Layout, bucket: int, gathering: int) -> int:
    """Return what a sync takes on a sender's GPU. `gathering` is what the largest tensor needs on its way."""
    buckets = _ON_SENDER + (_ON_COLOCATED_ENGINE if layout.colocated else 0)
    return (buckets - 1) * bucket + max(bucket, gathering)


def baselines_by_node(config: Config, layout: Layout, model_bytes: int) -> Counter[int]:
    """Return the host memory of the baselines: the first rank has one, and so has each external engine."""
    by_node = Counter[int]()
    if config.cluster.weight_sync == "delta" and config.algorithm.trains and layout.replicas:
        engines = [workers[0] for workers in layout.replicas] if config.generation.package else []
        for device in [layout.ranks[0], *engines]:
            by_node[device.node] += model_bytes
    return by_node
