"""A machine of the cluster, and how a process starts on it."""

import abc
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from rlx.process.link import Child, Launch, Spawn
from rlx.process.worker import Handle, Worker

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


class Node(abc.ABC):
    """A node is a machine on which the driver can start objects, each in a process of its own."""

    @property
    @abc.abstractmethod
    def machine(self) -> Machine: ...

    async def start(
        self,
        name: str,
        factory: Callable[[], Any],
        *,
        stall_timeout: float,
        gpus: Sequence[int] = (),
        defaults: Mapping[str, str] | None = None,
        python: str | None = None,
        plain_process: bool = False,
    ) -> Handle:
        """Start a process that sees only these GPUs. `defaults` are environment variables that the user's override.

        A `plain_process` is never one of Ray's own, and neither is one under another `python`.
        """
        await self.ready()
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
        return await self._launch(launch, factory, stall_timeout, plain_process or bool(python))

    async def ready(self) -> None:  # noqa: B027
        """Return once `machine` is one that can start processes. Another may have taken the place of a lost one."""

    @abc.abstractmethod
    async def _launch(
        self, launch: Launch, factory: Callable[[], Any], stall_timeout: float, plain_process: bool
    ) -> Handle: ...


class LocalNode(Node):
    """This is the driver's own machine, on which each object lives in a child process."""

    def __init__(self, machine: Machine, spawn: Spawn = Child.spawn) -> None:
        self._machine = machine
        self._spawn = spawn

    @property
    def machine(self) -> Machine:
        return self._machine

    async def _launch(
        self, launch: Launch, factory: Callable[[], Any], stall_timeout: float, plain_process: bool
    ) -> Handle:
        return await Worker.start(launch, factory, spawn=self._spawn, stall_timeout=stall_timeout)
