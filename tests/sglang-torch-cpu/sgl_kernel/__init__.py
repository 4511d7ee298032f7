"""Stands in for SGLang's compiled kernels, which it imports even where it then uses its own PyTorch versions."""

import os
from types import SimpleNamespace

import torch

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # compiling takes longer than any test
os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "0|0")  # or each of two ranks would want a NUMA node
# SGLang pins the host memory that holds routes, also where there is no GPU to copy from.
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0)


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def _random_bits(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """As the hash that it replaces, each row depends on its request's seed and position alone."""
    keys = (hash(pair) % 2**32 for pair in zip(seeds.tolist(), positions.tolist(), strict=True))
    return torch.stack(
        [torch.randint(2**32, columns.shape, generator=torch.Generator().manual_seed(key)) for key in keys]
    )


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"the kernel {name} has no stand-in")

    return missing
