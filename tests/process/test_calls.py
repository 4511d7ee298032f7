"""Plain functions in threads."""

import asyncio
import subprocess
import sys
import threading

import pytest

from rlx.process.calls import call

_ABANDONS_A_THREAD = """
import asyncio, threading
from rlx.process.calls import call

async def main():
    started = threading.Event()
    stuck = asyncio.create_task(call(lambda: (started.set(), threading.Event().wait())))
    while not started.is_set():
        await asyncio.sleep(0.01)
    stuck.cancel()
    await asyncio.wait([stuck])
    print(await call(lambda: "the next call ran"))

asyncio.run(main())
"""


def test_a_stuck_thread_holds_up_neither_the_next_call_nor_the_exit():
    result = subprocess.run([sys.executable, "-c", _ABANDONS_A_THREAD], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "the next call ran\n", "")


def test_any_number_of_calls_run_at_once():
    barrier = threading.Barrier(100, timeout=60)

    async def main():
        return await asyncio.gather(*(call(barrier.wait) for _ in range(100)))

    assert sorted(asyncio.run(main())) == list(range(100))


@pytest.mark.parametrize("error", [StopIteration, SystemExit, KeyboardInterrupt])
def test_an_exception_that_would_end_the_loop_is_an_error_of_its_call(error):
    def fail():
        raise error

    with pytest.raises(RuntimeError, match=f"the function raised {error.__name__}"):
        asyncio.run(call(fail))
