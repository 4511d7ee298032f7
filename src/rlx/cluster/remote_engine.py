"""An engine in a process of its own, which may belong to another virtualenv."""

from collections.abc import Callable

from torch import Tensor

from rlx.generation.base import Engine
from rlx.process import Worker
from rlx.records import Completion, Request


class RemoteEngine:
    def __init__(self, factory: Callable[[], Engine], python: str) -> None:
        self._factory, self._python = factory, python
        self._worker: Worker

    async def start(self) -> None:
        self._worker = await Worker.start("generation engine", self._factory, self._python)
        await self._worker.call("start")

    async def generate(self, request: Request) -> Completion:
        return await self._worker.call("generate", request)

    async def release(self, episode: int) -> None:
        await self._worker.call("release", episode)

    async def pause(self) -> None:
        await self._worker.call("pause")

    async def load_weights(self, bucket: dict[str, Tensor]) -> None:
        # Copies, because pickling a view would send all that it is a view of.
        await self._worker.call("load_weights", {name: tensor.to("cpu", copy=True) for name, tensor in bucket.items()})

    async def resume(self, version: int) -> None:
        await self._worker.call("resume", version)

    async def close(self) -> None:
        if hasattr(self, "_worker"):
            await self._worker.close()
