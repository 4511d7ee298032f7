"""Objects for tests to run in other processes."""

import asyncio
import os
import signal
import sys
import threading
import time

import numpy as np

from rlx.bulk import as_bulk
from rlx.errors import UserError
from rlx.process import progress


class Sleeper:
    def work(self, seconds, pids):
        (pids / str(os.getpid())).touch()
        time.sleep(seconds)
        return True

    def spin(self):
        while True:
            pass


class NoException(BaseException):
    """As torch's CheckpointException is."""


class Unloadable:
    """It pickles, but unpickling it calls this function."""

    def __init__(self, function, *args):
        self._reduced = function, args

    def __reduce__(self):
        return self._reduced


class ErrorWithTwoArguments(UserError):
    """pickle would build it again from its message alone."""

    def __init__(self, key, value):
        super().__init__(f"{key} must not be {value}")


def awkward(kind):
    """Something that cannot travel between processes."""
    return {
        "lock": threading.Lock(),
        "missing module": Unloadable(__import__, "only_in_the_other_process"),
        "exit": Unloadable(sys.exit, "usage: train.py FILE"),
    }[kind]


def stop_this_process():
    os.kill(os.getpid(), signal.SIGSTOP)


def slow_to_build():
    time.sleep(7)
    return Remote()


class Remote:
    """What the tests of the RPC call."""

    def __init__(self):
        self._events = []
        self._released = asyncio.Event()

    def echo(self, value):
        return value

    def pid(self):
        return os.getpid()

    def variable(self, name):
        return os.environ.get(name)

    def events(self):
        return self._events

    def with_bulk(self, size):
        return {"small": size, "large": as_bulk(np.arange(size))}

    async def call_other(self, handle, method):
        return await handle.call(method)

    def make(self, kind):
        return awkward(kind)

    def fail(self, kind):
        with_lock = UserError("the device is busy")
        with_lock.lock = threading.Lock()
        raise {
            "user": UserError("optim.lr is too high"),
            "bug": KeyError("weights"),
            "no exception": NoException("a key is missing"),
            "unpicklable": with_lock,
            "unloadable": ErrorWithTwoArguments("optim.lr", -1),
        }[kind]

    async def wait(self):
        try:
            await self._released.wait()
        except asyncio.CancelledError:
            self._events.append("cancelled")
            raise
        return "released"

    def release(self):
        self._released.set()

    async def join_batch(self, number):
        """The calls that began before the event loop's next turn, as an engine gathers a batch."""
        self._events.append(number)
        await asyncio.sleep(0)
        return list(self._events)

    async def work_steadily(self, seconds):
        for _ in range(round(seconds / 0.1)):
            await asyncio.sleep(0.1)
            progress.tick()
        return "done"

    def freeze(self):
        threading.Event().wait()

    def exit(self, status):
        os._exit(status)
