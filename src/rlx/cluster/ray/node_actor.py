"""The actor that stands for a node. It describes the machine, gives signs of life, and ends the run's processes."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import ray

from rlx.cluster.nodes import Machine
from rlx.errors import UserError
from rlx.process.stall_watch import has_stopped_process

_RAYS_TURN_SECONDS = 2
_EXIT_SECONDS = 30  # a process may take a while to give up a GPU


class NodeActor:
    """This holds the node's GPUs in Ray's books. The run's other actors there take theirs from it."""

    async def describe(self, folder: Path) -> Machine | UserError:
        address = ray.util.get_node_ip_address()
        if not (folder / "run.json").exists():
            return UserError(f"The node {address} does not see {folder}. Put run.dir on a file system that all share.")
        return Machine.here(address, list(map(str, ray.get_gpu_ids())))

    async def ending(self) -> None:
        """This call ends only with the actor, so the driver hears of that between two heartbeats."""
        await asyncio.Future[None]()

    async def stopped(self, pids: list[int]) -> set[int]:
        """Return those of these actors that a signal has stopped. Any answer shows that the node is in reach."""
        return set(filter(has_stopped_process, pids))

    async def kill(self, groups: list[int]) -> None:
        """Return once the process groups of an actor that Ray was told to kill have ended. The first is its own."""
        # Ray gets a moment, or it would print that the actor had crashed. It takes some seconds over a frozen one.
        await _wait_while(lambda: _runs_in(groups, groups[0]), _RAYS_TURN_SECONDS)
        for group in groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # the latter is macOS's word for a zombie
                os.killpg(group, signal.SIGKILL)
        await _wait_while(lambda: any(_runs_in(groups, pid) for pid in psutil.pids()), _EXIT_SECONDS)


async def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


def _runs_in(groups: list[int], pid: int) -> bool:
    try:
        return os.getpgid(pid) in groups and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (ProcessLookupError, psutil.NoSuchProcess):
        return False
