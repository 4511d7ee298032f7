"""An object in a child process, called as if it were here. A private socket pair carries the calls."""

import asyncio
import ctypes
import inspect
import itertools
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any, Self

from rlx.errors import RunError

_CREATE, _CANCEL = "<create>", "<cancel>"
_PR_SET_PDEATHSIG = 1


class WorkerDiedError(RunError):
    """The child process ended with calls unanswered."""


class _Channel:
    """Messages sent in one turn of the event loop arrive together, so the receiver batches them reproducibly."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._outbox: list[bytes] = []

    def send(self, *message: Any) -> None:
        self._outbox.append(pickle.dumps(message))
        if len(self._outbox) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        frame, self._outbox = pickle.dumps(self._outbox), []
        if not self._writer.is_closing():
            self._writer.write(len(frame).to_bytes(8))
            self._writer.write(frame)

    async def receive(self) -> list[Any]:
        """The next messages, or none once the other side has gone."""
        try:
            frame = await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(8)))
        except (asyncio.IncompleteReadError, ConnectionError):
            return []
        return [pickle.loads(message) for message in pickle.loads(frame)]

    def close(self) -> None:
        self._writer.close()


class Worker:
    """The parent's handle. A call ends with its result, its error, or the death of the process."""

    def __init__(self, name: str, process: asyncio.subprocess.Process, channel: _Channel) -> None:
        self._name, self._process, self._channel = name, process, channel
        self._ids = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._listener = asyncio.create_task(self._listen())

    @classmethod
    async def start(cls, name: str, factory: Callable[[], Any], python: str = sys.executable) -> Self:
        """Start `python`, and build the object there with `factory`, which must be picklable."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(python, "-c", f"from rlx.process import serve; serve({theirs.fileno()})"),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which may still need the worker
            )
        worker = cls(name, process, _Channel(*await asyncio.open_connection(sock=ours)))
        try:
            await worker.call(_CREATE, factory)
        except BaseException:
            await worker.close()
            raise
        return worker

    async def call(self, method: str, *args: Any) -> Any:
        if self._listener.done():
            raise self._listener.result()
        call_id = next(self._ids)
        self._calls[call_id] = asyncio.get_running_loop().create_future()
        self._channel.send(call_id, method, args)
        try:
            return await self._calls[call_id]
        except asyncio.CancelledError:
            self._channel.send(call_id, _CANCEL, ())
            raise
        finally:
            del self._calls[call_id]

    async def close(self) -> None:
        """Kill the process, whatever it is doing."""
        if self._process.returncode is None:
            self._process.kill()
        self._channel.close()
        await asyncio.shield(self._listener)

    async def _listen(self) -> WorkerDiedError:
        while messages := await self._channel.receive():
            for call_id, result, error in messages:
                if (call := self._calls.get(call_id)) and not call.done():
                    call.set_exception(error) if error else call.set_result(result)
        status = await self._process.wait()
        cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        death = WorkerDiedError(
            f"The {self._name} process (pid {self._process.pid}) {cause}. "
            "Its own error, if any, is above; signal 9 often means that memory ran out."
        )
        for call in self._calls.values():
            if not call.done():
                call.set_exception(death)
        return death


def serve(descriptor: int) -> None:
    """The child's main function. It ends when the parent does."""
    if sys.platform == "linux":  # elsewhere the closed socket ends it, once the current call returns
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to the whole job, and the parent has to save
    asyncio.run(_serve(socket.socket(fileno=descriptor)))


async def _serve(connection: socket.socket) -> None:
    channel = _Channel(*await asyncio.open_connection(sock=connection))
    calls: dict[int, asyncio.Task[None]] = {}
    target = None

    async def answer(call_id: int, method: str, args: tuple[Any, ...]) -> None:
        nonlocal target
        try:
            if method == _CREATE:
                target, result = args[0](), None
            else:
                result = getattr(target, method)(*args)
            channel.send(call_id, await result if inspect.isawaitable(result) else result, None)
        except RunError as error:
            channel.send(call_id, None, error)
        except Exception:  # as text, since the parent may lack the exception's class
            channel.send(call_id, None, RuntimeError(f"in process {os.getpid()}:\n{traceback.format_exc()}"))
        finally:
            del calls[call_id]

    while messages := await channel.receive():
        for call_id, method, args in messages:
            if method != _CANCEL:
                calls[call_id] = asyncio.create_task(answer(call_id, method, args))
            elif call_id in calls:
                asyncio.get_running_loop().call_soon(calls[call_id].cancel)  # after the call has begun
