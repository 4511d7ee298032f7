"""Connects the driver to Ray, and starts a Ray on this machine where there is none to join.

Ray's client retries for ever and takes over signals, so each of its blocking calls runs in a thread, under a limit.
"""

import asyncio
import atexit
import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

import ray

from rlx.errors import RunError, UserError, first_line
from rlx.process.calls import call
from rlx.process.link import Launch
from rlx.process.subprocesses import NO_REPORTS, end_with_this_process, private_ray, ray_cpus, ray_scratch
from rlx.process.timeouts import fair_timeout
from rlx.process.worker import Worker

log = logging.getLogger(__name__)

_START_SECONDS = 300
_STOP_SECONDS = 10
_SET_BY_RAY = ("RAY_CLIENT_MODE", "PYTHONBREAKPOINT")

_stuck_shutdown = threading.Event()  # set while Ray's client is closing, which a frozen raylet never lets it finish


class _PrivateRay:
    """This holds a Ray in a process of its own, which has another HOME and takes Ray's processes along when it ends."""

    def start(self, scratch: str) -> str:
        """Return its address. Ray sizes the object store by this machine's memory."""
        end_with_this_process()
        try:
            started = ray.init(
                "local",
                num_cpus=ray_cpus(),
                include_dashboard=False,
                _temp_dir=scratch,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise RunError(f"Ray did not start: {first_line(error)}") from None
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Ray has set a handler that exits
        return str(started.address_info["gcs_address"])


@contextlib.asynccontextmanager
async def connected(address: str | None) -> AsyncIterator[None]:
    """Connect until the block ends. A program that has called `ray.init` itself keeps that connection."""
    if _stuck_shutdown.is_set():
        raise RunError(
            f"Ray no longer answers on {socket.gethostname()}, where the driver runs. Restart Ray there, and resume."
        )
    if ray.is_initialized():
        if address not in (None, "auto", joined := ray.get_runtime_context().gcs_address):
            raise UserError(f"This program is connected to the Ray at {joined}. Set cluster.address=auto to use that.")
        yield
        return
    async with contextlib.AsyncExitStack() as stack:
        # Last, since the end of a private Ray frees a client that waits for a frozen part of it.
        stack.push_async_callback(_disconnect)
        if address:
            await _connect(address, {"RAY_AUTH_MODE": "token"}, on_loopback=False)
        else:
            scratch = stack.enter_context(ray_scratch())
            variables = private_ray(Path(scratch))
            host = await Worker.start(Launch("Ray", variables=variables), _PrivateRay)
            stack.push_async_callback(host.close)
            async with answering("Ray on this machine"):
                address = await host.call("start", scratch)
            token = {name: variables[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
            stack.push_async_callback(_disconnect)
            await _connect(str(address), token, on_loopback=True)
        yield


@contextlib.asynccontextmanager
async def answering(subject: str) -> AsyncIterator[None]:
    try:
        async with fair_timeout(_START_SECONDS):
            yield
    except TimeoutError:
        raise UserError(
            f"{subject} did not answer in {_START_SECONDS} s. Check cluster.address, and the load of the nodes."
        ) from None


async def _connect(address: str, variables: Mapping[str, str], *, on_loopback: bool) -> None:
    def connect() -> None:
        if address != "auto":
            _check_listening(address)
        ray.init(address, logging_level=logging.ERROR)

    try:
        with _settings({**NO_REPORTS, **variables}, on_loopback), _keeping_sigterm():
            async with answering(f"Ray at {address}"):
                await call(connect)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot join Ray at cluster.address={address}: {first_line(error)}\nThe cluster must run the same "
            "versions of Ray and Python, and RAY_AUTH_TOKEN or ~/.ray/auth_token must hold its token."
        ) from None


async def _disconnect() -> None:
    def shut_down() -> None:
        ray.shutdown()
        _stuck_shutdown.clear()

    with _keeping_sigterm(), contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_STOP_SECONDS):
            while _stuck_shutdown.is_set():
                await asyncio.sleep(0.05)
            if ray.is_initialized():
                _stuck_shutdown.set()
                await call(shut_down)
    if _stuck_shutdown.is_set():
        log.warning("Ray no longer answers on this machine, and its client may end this process.")
        atexit.unregister(ray.shutdown)  # which would wait for ever


@contextlib.contextmanager
def _settings(variables: Mapping[str, str], on_loopback: bool) -> Iterator[None]:
    """Have Ray's client read these settings. They leave the environment again, so no child gets the token."""
    earlier = {name: os.environ.get(name) for name in (*variables, *_SET_BY_RAY)}
    os.environ.update(variables)
    # Ray reads all of these once for a process, which may have used another Ray before.
    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
    constants = ray._private.ray_constants
    spans_machines = constants.ENABLE_RAY_CLUSTER
    if on_loopback:  # or Ray takes 127.0.0.1 to mean this machine's outside address
        constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = spans_machines
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray's client installs a handler below Python's, which aborts the process before the run could save."""
    try:
        yield
    finally:
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _check_listening(address: str) -> None:
    """Raise at once if nothing listens at the address. Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except OSError as error:
        raise UserError(
            f"Nothing answers at cluster.address={address}: {error.strerror or error}. Give the HOST:PORT that "
            "`ray start --head` printed, or null to start a Ray here."
        ) from None
