"""What a worker process does. It ends when its parent does."""

import asyncio
import ctypes
import inspect
import os
import signal
import socket
import sys
import traceback
from typing import Any

from rlx.errors import RunError
from rlx.process import progress
from rlx.process.limits import raise_open_file_limit
from rlx.process.link import Channel, Stream

CREATE, CANCEL, PULSE = "<create>", "<cancel>", "<pulse>"
_PR_SET_PDEATHSIG = 1


async def invoke(target: Any, method: str, args: tuple[Any, ...]) -> Any:
    result = getattr(target, method)(*args)
    return await result if inspect.isawaitable(result) else result


async def _serve(connection: socket.socket) -> None:
    channel = Channel(Stream(*await asyncio.open_connection(sock=connection)))
    calls: dict[int, asyncio.Task[None]] = {}
    target = None

    async def answer(call_id: int, method: str, args: tuple[Any, ...]) -> None:
        nonlocal target
        try:
            if method == CREATE:
                target, result = args[0](), None
            else:
                result = await invoke(target, method, args)
            channel.send(call_id, result, None)
        except (asyncio.CancelledError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # torch's CheckpointException is no Exception, and needs an answer too
            if not isinstance(error, RunError) and type(error) is not OSError:  # the parent may lack other classes
                error = RuntimeError(f"in process {os.getpid()}:\n{traceback.format_exc()}")
            channel.send(call_id, None, error)
        finally:
            del calls[call_id]

    async def pulse() -> None:
        while True:
            await asyncio.sleep(2 * progress.BEAT_SECONDS)
            if calls:
                channel.send(PULSE, progress.count(), None)

    pulsing = asyncio.create_task(pulse())
    while messages := await channel.receive():
        for call_id, method, args in messages:
            if method != CANCEL:
                calls[call_id] = asyncio.create_task(answer(call_id, method, args))
            elif call_id in calls:
                asyncio.get_running_loop().call_soon(calls[call_id].cancel)  # after the call has begun
    pulsing.cancel()


def main() -> None:
    if sys.platform == "linux":  # elsewhere the closed socket ends it, once the current call returns
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGTERM, signal.SIGUSR2):  # a scheduler signals the whole job, and the parent has to save
        signal.signal(number, signal.SIG_IGN)
    raise_open_file_limit()
    sys.path.append(os.getcwd())  # noqa: PTH109  # last, so that a user's file hides no library
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    asyncio.run(_serve(connection))
