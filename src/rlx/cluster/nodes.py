"""A machine of the cluster, and how a process starts on it."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from rlx.process.link import Launch, Spawn
from rlx.process.worker import Worker

LOOPBACK = "127.0.0.1"
# Another node's processes need these of the driver's variables to do as the driver's own would.
_PASSED_ON = (
    "HF_",
    "TRANSFORMERS_",
    "NCCL_",
    "GLOO_",
    "TORCH",
    "PYTORCH_",
    "PYTHONPATH",
    "OMP_",
    "VLLM_",
    "SGLANG_",
    "TLLM_",
    "TRTLLM_",
    "CUDA_",  # apart from CUDA_VISIBLE_DEVICES, which each process is given anew
    "CUBLAS_",
    "CUDNN_",
    "TRITON_",
    "NVTE_",
    "NVSHMEM_",
    "FI_",
    "OFI_",
    "UCX_",
)


@dataclass(frozen=True)
class Machine:
    """This describes the hardware of a node, and how to reach it."""

    address: str  # at which the other nodes reach it
    interface: str | None  # that has this address
    cores: int
    gpus: list[str]  # the run's own, as CUDA_VISIBLE_DEVICES names them

    @classmethod
    def here(cls, address: str, gpus: list[str]) -> "Machine":
        """Describe the machine that this is called on."""
        local_address = LOOPBACK if address.startswith("127.") else address
        interfaces = (
            name
            for name, entries in psutil.net_if_addrs().items()
            if any(entry.family == socket.AF_INET and entry.address == local_address for entry in entries)
        )
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return cls(address, next(interfaces, None), cores, gpus)


@dataclass(frozen=True)
class Node:
    """A node is a machine on which the driver can start processes."""

    machine: Machine
    spawn: Spawn

    async def start(
        self,
        name: str,
        factory: Callable[[], Any],
        *,
        stall_timeout: float,
        gpus: Sequence[int] = (),
        defaults: Mapping[str, str] | None = None,
        python: str | None = None,
    ) -> Worker:
        """Start a process that sees only these GPUs. `defaults` are environment variables that the user's override."""
        defaults = {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", **(defaults or {})}
        if self.machine.interface:  # or gloo looks the host's name up, and may listen where no peer can reach it
            defaults["GLOO_SOCKET_IFNAME"] = self.machine.interface
        passed_on = {key: value for key, value in os.environ.items() if key.startswith(_PASSED_ON)}
        variables: Mapping[str, str] = {
            **defaults,
            **passed_on,
            "CUDA_VISIBLE_DEVICES": ",".join(self.machine.gpus[gpu] for gpu in gpus),
        }
        launch = Launch(name, python, variables, str(Path.cwd()))
        return await Worker.start(launch, factory, spawn=self.spawn, stall_timeout=stall_timeout)
