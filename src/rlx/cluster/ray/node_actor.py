"""The actor that stands for a node. It describes the machine, gives signs of life, and ends the run's processes."""

import asyncio
import contextlib
import time
from pathlib import Path

import psutil
import ray

from rlx.cluster.nodes import Machine
from rlx.errors import UserError
from rlx.process.stall_watch import has_stopped_process

_EXIT_SECONDS = 30  # a process may take a while to give up a GPU


class NodeActor:
    """This holds the node's GPUs in Ray's books. The run's other actors there take theirs from it."""

    def __init__(self) -> None:
        self._processes: dict[int, psutil.Process] = {}  # which tell an actor from a later process with its pid

    async def describe(self, folder: Path) -> Machine | UserError:
        address = ray.util.get_node_ip_address()
        if not (folder / "run.json").exists():
            return UserError(f"The node {address} does not see {folder}. Put run.dir on a file system that all share.")
        return Machine.here(address, list(map(str, ray.get_gpu_ids())))

    async def ending(self) -> None:
        """This call ends only with the actor, so the driver hears of that between two heartbeats."""
        await asyncio.Future[None]()

    async def adopt(self, pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._processes[pid] = psutil.Process(pid)

    async def stopped(self, pids: list[int]) -> set[int]:
        """Return those of these actors that a signal has stopped. Any answer shows that the node is in reach."""
        return set(filter(has_stopped_process, pids))

    async def family(self, pid: int) -> list[int]:
        """Adopt what an actor has started, which could not be found once the actor has gone, and return all pids."""
        children = []
        with contextlib.suppress(KeyError, psutil.NoSuchProcess):
            children = self._processes[pid].children(recursive=True)
        self._processes |= {child.pid: child for child in children}
        return [pid, *(child.pid for child in children)]

    async def kill(self, pids: list[int]) -> None:
        """Return once these have ended. Ray itself kills a frozen actor only after some seconds."""
        processes = [self._processes.pop(pid) for pid in pids if pid in self._processes]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(_is_running, processes)) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
