"""Objects for tests to run in other processes."""

import os
import time


class Sleeper:
    def work(self, seconds, pids):
        (pids / str(os.getpid())).touch()
        time.sleep(seconds)
        return True
