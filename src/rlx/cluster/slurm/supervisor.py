"""The batch script runs the supervisor, on the first node and outside any container. It alone talks to Slurm."""

import asyncio
import logging
import os
import re
import secrets
import shlex
import signal
import socket
import sys
import time
from pathlib import Path

from rlx.artifacts.console import log_to_console
from rlx.artifacts.run_folder import RunFolder
from rlx.cluster.slurm.commands import WRITABLE, job_field, slurm
from rlx.cluster.slurm.job import CONTAINER, DEADLINE, HEAD, Frozen, JobRecord
from rlx.cluster.slurm.resources import allocated_cores
from rlx.cluster.slurm.services import Services
from rlx.config.clusters import slurm_seconds
from rlx.config.secrets import concealed, concealing_errors
from rlx.errors import RunError, exit_on_error, first_line
from rlx.process.concurrency import cancel
from rlx.process.limits import raise_open_file_limit

log = logging.getLogger(__name__)

_REQUEUE_SECONDS = 10  # for the nodes' tasks to end, after the run has saved
_SAVE_SECONDS = 600


def supervise(frozen: Frozen) -> None:
    """Run the job.

    This ends by SystemExit: submitit would save a result, and trips over those of earlier allocations.
    """
    log_to_console()
    raise_open_file_limit()  # srun hands it on to the services and to Ray
    with exit_on_error(), concealing_errors():
        supervisor = _Supervisor(frozen)
        try:
            asyncio.run(supervisor.run())
        except Exception as error:
            supervisor.record.update(error=concealed(first_line(error)))
            raise
    raise SystemExit(0)


class _Supervisor:
    """The supervisor starts a job's services and its nodes' tasks, and requeues the job until the run is finished."""

    def __init__(self, frozen: Frozen) -> None:
        self._frozen = frozen
        self._config, self._command = frozen.load()
        self._cluster = self._config.cluster
        self._folder = RunFolder(Path(str(self._config.run.dir)))
        self.record = JobRecord(self._folder.path)
        self._job = os.environ["SLURM_JOB_ID"]
        self._signalled = asyncio.Event()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGUSR2):
            asyncio.get_running_loop().add_signal_handler(number, self._signalled.set)
        with self.record.locked():
            starts = self._check_progress()
            self.record.update(starts=starts)
        log.info("Job %s, allocation %d, from step %d.", self._job, len(starts), starts[-1])
        nodes = slurm("scontrol", "show", "hostnames").split()
        # This node comes first, wherever it is in the list: the port of Ray's head is chosen here.
        nodes.sort(key=lambda node: node != os.environ["SLURMD_NODENAME"])
        hosts = {node: _address(node) for node in nodes}
        services = Services(self._cluster, hosts, self.record.folder)
        try:
            await self._train(services, dict(list(hosts.items())[: self._cluster.nodes]))
        finally:
            await services.stop()
        if self._folder.is_finished(self._config.run.steps):
            return
        state, _, reason = job_field(self._job, "%T %r").partition(" ")
        if state != "RUNNING" and reason != "TimeLimit":
            log.info("The job is %s, so rlx does not requeue it.", state.lower())
            return
        self._check_progress()
        log.info("Requeueing job %s.", self._job)
        slurm("scontrol", "requeue", self._job)

    def _check_progress(self) -> list[int]:
        """Return the step at each start of the job, with one more start now.

        Slurm also requeues by itself, so a start asks too.
        """
        starts = [*self.record.read().get("starts", []), self._folder.checkpoints.newest().step]
        resume = f"To go on:\n  {self._command}"
        if len(starts) > 2 and starts[-3] == starts[-1]:
            raise RunError(
                f"Two allocations in a row saved no step. Raise cluster.time, or shorten the steps. {resume}"
            )
        if len(starts) > self._cluster.max_requeues + 1:
            raise RunError(f"The cluster.max_requeues={self._cluster.max_requeues} requeues are used up. {resume}")
        return starts

    async def _train(self, services: Services, hosts: dict[str, str]) -> None:
        signalled = asyncio.create_task(self._signalled.wait())
        starting = asyncio.create_task(services.start())
        await asyncio.wait([signalled, starting], return_when=asyncio.FIRST_COMPLETED)  # each service has a limit
        if signalled.done():
            await cancel([starting])
            return
        tasks = await self._start_tasks(hosts, starting.result())
        ended = asyncio.create_task(tasks.wait())
        broken = asyncio.create_task(services.failure())
        await asyncio.wait([ended, broken, signalled], return_when=asyncio.FIRST_COMPLETED)
        if not ended.done():
            if job_field(self._job, "%T") == "RUNNING":  # or Slurm has signalled the tasks itself
                slurm("scancel", "--signal=USR2", self._job)
            await asyncio.wait([ended], timeout=_SAVE_SECONDS)
        failure = broken.result() if broken.done() else None
        status = tasks.returncode
        await cancel([ended, broken, signalled])
        if status is None:
            tasks.kill()
        if failure:
            raise failure
        if status != 0 and not self._signalled.is_set():
            cause = self._folder.manifest.get("error", "Its own error is above.")
            raise RunError(f"A node's task ended with status {status}: {cause}")

    async def _start_tasks(self, hosts: dict[str, str], variables: dict[str, str]) -> asyncio.subprocess.Process:
        cluster, frozen = self._cluster, self._frozen
        first = next(iter(hosts.values()))
        with socket.create_server((first, 0)) as probe:
            head = f"{first}:{probe.getsockname()[1]}"
        variables |= {HEAD: head, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        if left := slurm_seconds(job_field(self._job, "%L")):  # and not cluster.time, which the site may have cut
            variables[DEADLINE] = f"{time.time() + left - _REQUEUE_SECONDS}"
        cores = cluster.cpus_per_node or allocated_cores(os.environ["SLURM_JOB_CPUS_PER_NODE"])
        container = [*shlex.split(os.environ[CONTAINER]), WRITABLE] if cluster.image else []
        command = [
            *("srun", "--overlap", "--kill-on-bad-exit=1", "--mpi=none", f"--nodelist={','.join(hosts)}"),
            *(f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", f"--cpus-per-task={cores}"),
            *container,
            *(cluster.python if cluster.image else sys.executable, "-u", "-P", "-m", "rlx.node", str(frozen.folder)),
            *(f"{node}={address}" for node, address in hosts.items()),
        ]
        return await asyncio.create_subprocess_exec(
            *command, env=os.environ | variables, stdin=asyncio.subprocess.DEVNULL
        )


def _address(node: str) -> str:
    """Return a node's IP address. A node's name in Slurm need not be a host's."""
    match = re.search(r"NodeAddr=(\S+)", slurm("scontrol", "show", "node", node))
    return socket.gethostbyname(match[1] if match else node)
