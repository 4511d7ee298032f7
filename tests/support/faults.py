"""Faults for a child process to set up before it runs rlx."""

import asyncio
import itertools
import os
import resource
import signal
from pathlib import Path

from rlx.policy.optimizer import Optimizer
from rlx.policy.storage import Storage
from rlx.trainers import rl


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_write(number):
    """Just before the process's n-th flush, renaming or removal of a folder."""
    calls = itertools.count(1)

    def counted(real):
        return lambda *args, **kwargs: _die() if next(calls) == number else real(*args, **kwargs)

    for name in ("fsync", "rename", "replace", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))


def die_in_save(number):
    real, calls = Storage.save, itertools.count(1)

    def save(self, state, folder):
        real(self, state, folder)
        if next(calls) == number:
            _die()

    Storage.save = save


def terminate_in_validation(step):
    real = rl.validate

    async def validate(*args):
        if args[-1] == step:
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(60)
        return await real(*args)

    rl.validate = validate


def limit_file_size(size):
    """Writes beyond this size fail, as they do on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def interrupt_a_pipeline():
    """Ctrl-C on `rlx | tee`, in the middle of the first update."""
    real = Optimizer.step

    def step(self, lr):
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        os.kill(os.getpid(), signal.SIGINT)
        return real(self, lr)

    Optimizer.step = step


def is_told_to_finish(step, metrics):
    """A callback, by which a run lasts until the file `finish` is there."""
    return Path("finish").exists()
