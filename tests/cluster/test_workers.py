import asyncio

import pytest

from rlx.cluster.nodes import LOOPBACK, Machine, Node
from rlx.process.link import Child
from tests.support.workers import Failing


def test_an_error_that_is_no_exception_reaches_the_caller():
    async def main():
        worker = await Node(Machine.here(LOOPBACK, []), Child.spawn).start("worker", Failing, patience=60)
        try:
            with pytest.raises(RuntimeError, match="NoException: a key is missing"):
                await asyncio.wait_for(worker.call("work"), 60)
        finally:
            await worker.close()

    asyncio.run(main())
