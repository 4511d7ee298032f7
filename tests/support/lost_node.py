"""A driver that has bulk made on another node than its own, and sends it on once the test has stopped that node."""

import asyncio
import sys
from pathlib import Path

from rlx.cluster.ray import RayCluster
from rlx.config.clusters import RayConfig
from rlx.errors import BulkLostError
from tests.support.workers import Remote


async def main(address):
    Path("run.json").touch()
    async with RayCluster(RayConfig(address=address, nodes=2, gpus_per_node=0)).allocate(Path.cwd()) as nodes:
        nodes.sort(key=lambda node: node.machine.address)
        reader, maker = await asyncio.gather(*(node.start("actor", Remote, stall_timeout=600) for node in nodes))
        try:
            result = await maker.call("with_bulk", 10**6)
            Path("made").touch()
            await maker.death()
            await reader.call("echo", result["large"][:3])
        except BulkLostError as error:
            print(error)
        finally:
            await asyncio.gather(reader.close(), maker.close())


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
