"""Finds out, before a model loads, whether this process can use its GPU."""

import functools

import torch

from rlx.errors import UserError, first_line


@functools.cache
def require_working_gpu() -> None:
    require_driver()
    require_triton()


def require_driver() -> None:
    """torch counts GPUs without starting CUDA, so a driver that is too old shows only in the first operation."""
    try:
        torch.ones(1, device="cuda").sum().item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises the latter
        raise UserError(
            f"torch {torch.__version__} cannot compute on the GPU: {first_line(error)}\n"
            "Check with nvidia-smi that the GPU is free, and that the driver's CUDA version is at least torch's "
            f"({torch.version.cuda}); CUDA 13 needs driver 580. Update the driver, or install a torch for its CUDA. "
            "cluster.gpus_per_node=0 uses the CPU."
        ) from None


def require_triton() -> None:
    """Attention on a GPU is compiled by Triton, which builds a C module for its first kernel."""
    try:
        from rlx.models.triton_probe import add_one

        number = torch.zeros(1, device="cuda")
        add_one[(1,)](number)
        if number.item() != 1:
            raise RuntimeError("its kernel gave a wrong result")
    except Exception as error:  # from the import, the C compiler, ptxas or the driver
        raise UserError(
            f"Triton cannot compile for the GPU: {type(error).__name__}: {first_line(error)}\n"
            "It needs a C compiler and Python's headers (`apt install gcc python3-dev`, or set CC), a cache that it "
            "can write (TRITON_CACHE_DIR), and the version of triton that pip installs with this torch."
        ) from None
