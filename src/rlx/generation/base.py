"""What an engine is. Its calls are async and carry plain records, so it may live in another process."""

from typing import TYPE_CHECKING, Protocol

from rlx.records import Completion, Request

if TYPE_CHECKING:
    from torch import Tensor


class Engine(Protocol):
    """Built as `Class(config.generation, model=, device=, shared=)`.

    `shared` is the policy's own model or None. An engine that is given one samples from it, and is sent no weights.
    """

    async def start(self) -> None: ...

    async def generate(self, request: Request) -> Completion:
        """Many calls may be in progress; cancelling one aborts it. A fault of the engine is raised as RunError."""

    async def release(self, episode: int) -> None:
        """The episode makes no more requests, so whatever was kept of its history can go."""

    async def pause(self) -> None:
        """Returns once no token is being computed. Requests wait, and keep what they have sampled."""

    async def load_weights(self, bucket: "dict[str, Tensor]") -> None:
        """Replace some weights, by their Hugging Face names. Only while paused."""

    async def resume(self, version: int) -> None:
        """Go on, with the weights now known as `version`. No new request is served from a cache of older ones."""

    async def close(self) -> None: ...
