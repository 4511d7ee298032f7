"""An engine that writes down what it sees of each weight sync, so that a test can watch it from another process."""

import asyncio
import json
import os
from pathlib import Path

from rlx.generation.torch.engine import TorchEngine


class RecordingEngine(TorchEngine):
    """It writes buckets.jsonl and completions.jsonl, and sees to it that the second step's sync interrupts requests."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._requests = 0
        self._may_begin = asyncio.Event()

    async def generate(self, request):
        if not request.urgent:  # the step itself waits for an urgent one
            await self._may_begin.wait()
        self._requests += 1
        try:
            completion = await super().generate(request)
        finally:
            self._requests -= 1
        _append("completions.jsonl", versions=completion.versions.tolist())
        return completion

    async def pause(self):
        self._may_begin.set()
        for _ in range(3):  # turns of the loop, in which the requests that were held begin their first token
            await asyncio.sleep(0)
        await super().pause()

    async def load_weights(self, update):
        [checksums] = await super().load_weights(update)
        size = sum(self.model.module.get_parameter(name).nbytes for name in checksums)
        _append("buckets.jsonl", pid=os.getpid(), bytes=size, requests=self._requests)
        return [checksums]

    async def resume(self, version):
        if version == 1:  # the second step has its groups, so only the third step's requests are held
            self._may_begin.clear()
        await super().resume(version)


def _append(name, **entry):
    with Path(name).open("a") as file:
        print(json.dumps(entry), file=file)
