"""This is the task on each node of a Slurm job: a node of Ray, and on the first node the run."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tenacity import RetryError, Retrying, retry_if_not_result, stop_after_delay, wait_fixed

from rlx import guardian, runner
from rlx.artifacts.console import log_to_console
from rlx.cluster.slurm.job import DEADLINE, HEAD, Frozen
from rlx.config import given
from rlx.config.secrets import conceal_tracebacks, concealing_errors
from rlx.errors import Interrupted, RunError, exit_on_error
from rlx.process.subprocesses import quiet_ray, ray_cpus, short_tmp

_JOB_SIGNALS = (signal.SIGTERM, signal.SIGUSR2)
_JOIN_SECONDS = 300
_POLL_SECONDS = 0.5
_REFUSALS = 6  # in a row, after which the head counts as gone


def main(frozen: Frozen, addresses: dict[str, str]) -> None:
    """Run this node's task.

    `addresses` are by the nodes' names, with the first node first. Slurm may number its tasks in another order.
    """
    conceal_tracebacks()
    node = os.environ["SLURMD_NODENAME"]
    config, command = frozen.load()
    is_first = node == next(iter(addresses))
    os.chdir(frozen.work)
    _shield_descendants(stop=is_first)
    log_to_console()
    with exit_on_error(), concealing_errors(), contextlib.ExitStack() as stack, contextlib.suppress(Interrupted):
        if len(addresses) > 1:
            ray, log = stack.enter_context(_ray_node(addresses[node], config.cluster.gpus_per_node or 0, is_first))
        if is_first:
            stack.enter_context(given.providing(frozen.given_objects()))
            runner.run(config, command, float(os.environ[DEADLINE]) - time.time() if DEADLINE in os.environ else None)
        else:
            wait_for_the_run(ray, log)


def wait_for_the_run(ray: subprocess.Popen[bytes], log: Path) -> None:
    """Return once the first node refuses connections to Ray's head, which ends with the run.

    Any other failure to connect says nothing about the run. If it lasts, Ray ends on this node, and so does the wait.
    """
    refusals = 0
    while refusals < _REFUSALS:
        refusals = refusals + 1 if isinstance(_connect_to_head(), ConnectionRefusedError) else 0
        if not refusals and ray.poll() is not None:
            raise RunError(f"Ray has ended on {socket.gethostname()}:\n{log.read_text()[-3000:]}")
        time.sleep(_POLL_SECONDS)


def _shield_descendants(*, stop: bool) -> None:
    """Slurm signals every process of a job, and Ray or Gym would end before the run had saved.

    What the main thread starts inherits its mask. The signals still reach this process, through one idle thread.
    """

    def interrupt(number: int, _: object) -> None:
        if stop:  # before training begins; then the run sets handlers of its own
            raise SystemExit(0)

    for number in _JOB_SIGNALS:
        signal.signal(number, interrupt)
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)


@contextlib.contextmanager
def _ray_node(address: str, gpus: int, is_head: bool) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    head = os.environ[HEAD]
    # All nodes use the head's path for their own files.
    shared = Path(short_tmp(), f"rlx-{os.environ['SLURM_JOB_ID']}-{head.rpartition(':')[2]}")
    role = ["--head", f"--port={head.rpartition(':')[2]}", "--include-dashboard=false", f"--temp-dir={shared}"]
    command = [
        *(sys.executable, "-P", guardian.__file__),
        *(sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block"),
        *(role if is_head else [f"--address={head}"]),
        *(f"--node-ip-address={address}", f"--num-cpus={ray_cpus()}", f"--num-gpus={gpus}"),
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
    ]
    deadline = time.monotonic() + _JOIN_SECONDS
    if not is_head:  # if the head never listens, Ray's own log says so below
        _poll(lambda: _connect_to_head() is None, deadline)
    with tempfile.TemporaryDirectory(prefix="rlx-") as home, (log := Path(home, "ray.log")).open("wb") as output:
        variables = os.environ | quiet_ray(Path(home)) | {"PYTHONUNBUFFERED": "1"}
        ray = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=output, stderr=output)
        try:
            _poll(lambda: _has_started(log) or ray.poll() is not None, deadline)
            if not _has_started(log):
                raise RunError(f"Ray did not start on {socket.gethostname()}:\n{log.read_text()[-3000:]}")
            yield ray, log
        finally:
            ray.communicate()  # closes the guardian's input
            shutil.rmtree(shared, ignore_errors=True)


def _poll(condition: Callable[[], bool], deadline: float) -> None:
    """Return once the condition holds, or at the deadline."""
    retrying = Retrying(
        retry=retry_if_not_result(bool), stop=stop_after_delay(deadline - time.monotonic()), wait=wait_fixed(0.2)
    )
    with contextlib.suppress(RetryError):
        retrying(condition)


def _has_started(ray_log: Path) -> bool:
    return "Ray runtime started" in ray_log.read_text(errors="replace")


def _connect_to_head() -> OSError | None:
    """Try to connect to Ray's head, and return the error if that fails."""
    host, _, port = os.environ[HEAD].rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=60).close()
    except OSError as error:
        return error
    return None


if __name__ == "__main__":
    main(Frozen(Path(sys.argv[1])), dict(argument.split("=") for argument in sys.argv[2:]))
