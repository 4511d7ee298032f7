"""Objects for tests to run in other processes."""

import os
import time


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


class Failing:
    def work(self):
        raise NoException("a key is missing")
