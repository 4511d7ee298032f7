"""An engine that does nothing, and can be a part of one that spans nodes."""

import asyncio
import os

from rlx.errors import BroadcastError, UserError


class Part:
    def __init__(self, folder, failing=None, part=None):
        self._folder, self._failing, self._part = folder, failing, part
        (folder / f"{os.getpid()}.pid").touch()
        self._fail_in("constructor")

    def rendezvous_port(self):
        return 1234

    async def start(self, port):
        self._fail_in("start")
        found = self._part.addresses, port, os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()
        (self._folder / f"part{self._part.node_rank}").write_text(repr(found))
        if self._failing:
            await self.generate()  # as for the part that never comes
        return self._part.node_rank

    async def generate(self):
        await asyncio.Event().wait()

    def fail(self):
        raise UserError("a collective broke")

    def load_weights(self):
        raise BroadcastError("it was aborted")

    def _fail_in(self, step):
        if self._part.node_rank and self._failing == f"error in {step}":
            raise UserError("the follower's own error")
        if self._part.node_rank and self._failing == f"death in {step}":
            os._exit(3)
