"""Translates rlx's share of a GPU's total memory for the engines that take a fraction of its free memory."""

import torch

from rlx.errors import UserError

_LARGEST_FRACTION = 0.9  # the rest is for activations, CUDA graphs and the buckets of a weight sync


def free_and_total() -> tuple[int, int]:
    """Returns the bytes of this process's fullest GPU. It asks NVML, since a CUDA context would itself take memory."""
    totals = [torch.cuda.get_device_properties(gpu).total_memory for gpu in range(torch.cuda.device_count())]
    return min((total - torch.cuda.device_memory_used(gpu), total) for gpu, total in enumerate(totals))


def fraction_of_free(share: float, loaded_bytes: int = 0) -> float:
    """Return the fraction of the free memory with which an engine takes `share` of each GPU.

    `loaded_bytes` is what the engine puts on each GPU before it measures the free memory. They count towards the share.
    """
    free, total = free_and_total()
    allowed = min(share * total, free)
    if loaded_bytes >= allowed:
        raise UserError(
            f"The engine's weights take {loaded_bytes / 2**30:.1f} GiB of each GPU, and it may use only "
            f"{allowed / 2**30:.1f} GiB ({share:.0%} of {total / 2**30:.1f} GiB, with {free / 2**30:.1f} GiB free). "
            "Raise generation.tensor_parallel, or give the engines GPUs of their own with cluster.colocate=false."
        )
    return min((allowed - loaded_bytes) / (free - loaded_bytes), _LARGEST_FRACTION)
