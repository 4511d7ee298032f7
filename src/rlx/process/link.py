"""The connection to a child process: frames of bytes over a private socket pair, and pickled messages in those."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from rlx.errors import UserError
from rlx.process.messages import SerializationError, pickling, unpickling

_EXIT_SECONDS = 10
# With these, MPI takes a process for a rank of the job that started rlx. Blank values mislead it too.
_LAUNCHER_VARIABLES = ("PMI_", "PMIX_", "MPI_", "OMPI_", "SLURM_")


@dataclass(frozen=True)
class Launch:
    """A launch says how to start a worker process: under which name, with which Python, and in which environment."""

    name: str  # for messages, and for `ps`
    python: str | None = None  # by default, the interpreter that starts it
    variables: Mapping[str, str] = field(default_factory=dict)  # environment variables, added to the parent's
    folder: str | None = None  # its working directory

    def environment(self) -> dict[str, str]:
        variables = {key: value for key, value in os.environ.items() if not key.startswith(_LAUNCHER_VARIABLES)}
        variables |= self.variables
        if self.python:  # which need not have rlx, and whose compilers look for its own programs
            _prepend(variables, "PYTHONPATH", Path(__file__).with_name("import_shim"))
            _prepend(variables, "PATH", Path(self.python).parent)
        return variables

    def missing(self, path: str) -> UserError:
        return UserError(
            f"The {self.name} cannot start on {socket.gethostname()}, which has no {path}. "
            "Every node needs the working directory and the virtualenvs at the same paths."
        )


def _prepend(variables: dict[str, str], name: str, folder: Path) -> None:
    search_path = variables.get(name)
    variables[name] = f"{folder}{os.pathsep}{search_path}" if search_path else str(folder)


class SocketStream:
    """A socket stream delivers each byte string in one piece, and in order. Each frame follows its length."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.writelines([len(frame).to_bytes(8), frame])

    async def receive(self) -> bytes:
        """Return the next frame, or an empty one once the other side has gone."""
        try:
            length = int.from_bytes(await self._reader.readexactly(8))
            return await self._reader.readexactly(length)
        except (asyncio.IncompleteReadError, ConnectionError):
            self._writer.close()
            return b""


class Child(SocketStream):
    """A child is the connection to a process on this machine. When that ends, so does whatever it started."""

    def __init__(self, process: asyncio.subprocess.Process, *streams: Any) -> None:
        super().__init__(*streams)
        self.pid = process.pid
        self._process = process
        self._status = asyncio.create_task(self._wait_and_kill_group())

    @classmethod
    async def spawn(cls, launch: Launch) -> Self:
        parent_end, child_end = socket.socketpair()
        command = [launch.python or sys.executable, "-P", "-m", "rlx.process", str(child_end.fileno()), launch.name]
        with child_end:
            try:
                process = await asyncio.create_subprocess_exec(
                    *command,
                    stdin=asyncio.subprocess.DEVNULL,
                    env=launch.environment(),
                    cwd=launch.folder,
                    pass_fds=[child_end.fileno()],
                    start_new_session=True,  # Ctrl-C is for the parent, which may still need the worker
                )
            except FileNotFoundError as error:
                parent_end.close()
                raise launch.missing(error.filename) from None
        return cls(process, *await asyncio.open_connection(sock=parent_end))

    def hang_up(self) -> None:
        """Closes the socket, at which the process ends by itself unless it is stuck."""
        if not self._writer.is_closing():
            with contextlib.suppress(OSError):  # it has just ended
                self._writer.write_eof()
            self._writer.close()

    async def kill(self) -> None:
        if not self._status.done():
            self._kill_group()

    async def ending(self) -> str:
        """Say how the process ended. Call it after the last frame."""
        await asyncio.wait([self._status], timeout=_EXIT_SECONDS)
        if not self._status.done():
            self._kill_group()
        status = await self._status
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    async def _wait_and_kill_group(self) -> int:
        status = await self._process.wait()
        self._kill_group()
        return status

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the latter is macOS's word for a zombie
            os.killpg(self._process.pid, signal.SIGKILL)


Spawn = Callable[[Launch], Awaitable[Child]]


@dataclass(frozen=True)
class Received:
    """This is a message from the other process, with its content or the reason why that could not be unpickled."""

    call_id: int
    content: Any
    error: SerializationError | None = None


class Channel:
    """A channel carries pickled messages over a socket stream.

    Messages sent in one turn of the event loop arrive together, so the receiver batches them reproducibly.
    """

    def __init__(self, stream: SocketStream) -> None:
        self._stream = stream
        self._outbox: list[tuple[int, str, bytes]] = []

    def send(self, call_id: int, content: Any, description: str) -> None:
        """Raises SerializationError. `description` names the content in such an error, here or at the receiver."""
        with pickling(description):
            pickled = pickle.dumps(content)
        # The id stays outside the pickle, so that the receiver knows which call to fail if it cannot read that.
        self._outbox.append((call_id, description, pickled))
        if len(self._outbox) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        frame = pickle.dumps(self._outbox)
        self._outbox = []
        self._stream.send(frame)

    async def receive(self) -> list[Received]:
        """Return the next messages, or none once the other side has gone."""
        frame = await self._stream.receive()
        return [_unpickled(*message) for message in pickle.loads(frame)] if frame else []


def _unpickled(call_id: int, description: str, pickled: bytes) -> Received:
    try:
        with unpickling(description):
            return Received(call_id, pickle.loads(pickled))
    except SerializationError as error:
        return Received(call_id, None, error)
