"""The main program of a worker process, which ends when its parent does."""

import asyncio
import ctypes
import inspect
import os
import signal
import socket
import sys
from typing import Any

from rlx.process import progress
from rlx.process.limits import raise_open_file_limit
from rlx.process.link import Channel, SocketStream
from rlx.process.messages import CREATE, SerializationError, describe_error, describe_result, portable

# The parent sends (method, args) under a call's id, and the worker replies with (result, error) under the same id.
CANCEL = "<cancel>"  # in place of a method
PULSE = -1  # in place of an id; the content is the worker's count of progress
_PR_SET_PDEATHSIG = 1


async def invoke(target: Any, method: str, args: tuple[Any, ...]) -> Any:
    result = getattr(target, method)(*args)
    return await result if inspect.isawaitable(result) else result


class _Server:
    """The server is the worker's end of the RPC. It holds the object, and runs each call of it in a task."""

    def __init__(self, channel: Channel, name: str) -> None:
        self._channel = channel
        self._name = name
        self._target: Any = None
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def serve(self) -> None:
        """Returns when the parent has gone."""
        pulsing = asyncio.create_task(self._pulse())
        while messages := await self._channel.receive():
            for message in messages:
                if message.error:
                    self._send_error(message.call_id, message.error)
                else:
                    self._dispatch(message.call_id, *message.content)
        pulsing.cancel()

    def _dispatch(self, call_id: int, method: str, args: tuple[Any, ...]) -> None:
        if method != CANCEL:
            self._calls[call_id] = asyncio.create_task(self._answer(call_id, method, args))
        elif call_id in self._calls:
            asyncio.get_running_loop().call_soon(self._calls[call_id].cancel)  # after the call has begun

    async def _answer(self, call_id: int, method: str, args: tuple[Any, ...]) -> None:
        try:
            if method == CREATE:
                [factory] = args
                self._target = factory()
                result = None
            else:
                result = await invoke(self._target, method, args)
            self._channel.send(call_id, (result, None), describe_result(method, self._name))
        except (asyncio.CancelledError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # torch's CheckpointException is no Exception, and needs an answer too
            self._send_error(call_id, portable(error))
        finally:
            del self._calls[call_id]

    def _send_error(self, call_id: int, error: BaseException) -> None:
        description = describe_error(error, self._name)
        try:
            self._channel.send(call_id, (None, error), description)
        except SerializationError as failure:  # which holds only text
            self._channel.send(call_id, (None, failure), description)

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(2 * progress.BEAT_SECONDS)
            if self._calls:
                self._channel.send(PULSE, progress.count(), "A heartbeat")


async def _serve(connection: socket.socket, name: str) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)
    await _Server(Channel(SocketStream(reader, writer)), name).serve()


def main() -> None:
    if sys.platform == "linux":  # elsewhere the closed socket ends it, once the current call returns
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGTERM, signal.SIGUSR2):  # a scheduler signals the whole job, and the parent has to save
        signal.signal(number, signal.SIG_IGN)
    raise_open_file_limit()
    sys.path.append(os.getcwd())  # noqa: PTH109  # last, so that a user's file hides no library
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    asyncio.run(_serve(connection, name=sys.argv[2]))
