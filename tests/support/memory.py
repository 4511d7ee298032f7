"""A policy whose passes through the model run under a real limit on memory."""

import os
import resource
from contextlib import contextmanager

import psutil
import torch

from rlx.models.device import free_memory
from rlx.policy.fsdp import FsdpPolicy


class CappedPolicy(FsdpPolicy):
    """On the last rank, a pass may take `headroom_mb` beyond what the loaded policy took."""

    def __init__(self, config, *, headroom_mb, **context):
        super().__init__(config, **context)
        self._headroom = headroom_mb * 2**20

    async def start(self):
        part = await super().start()
        free_memory(self._device)
        if self._device.type == "cuda":
            self._gpu_bytes = self._headroom + torch.cuda.memory_reserved()
        return part

    def _run_micro_batch(self, *args):
        if int(os.environ.get("RANK", 0)) + 1 < int(os.environ.get("WORLD_SIZE", 1)):
            return super()._run_micro_batch(*args)
        # On a CPU it is measured anew, since each thread that a save starts reserves address space too.
        on_gpu = self._device.type == "cuda"
        with _gpu_cap(self._gpu_bytes) if on_gpu else _cpu_cap(self._headroom + psutil.Process().memory_info().vms):
            return super()._run_micro_batch(*args)


@contextmanager
def _cpu_cap(size):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextmanager
def _gpu_cap(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
