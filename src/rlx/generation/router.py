"""Chooses a replica for each request. The driver has a router, and so has each rollout worker."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from rlx.errors import RunError, UserError
from rlx.process.worker import Handle, WorkerDiedError
from rlx.records import Completion, Request


@dataclass(frozen=True)
class Replicas:
    """This is what a router must know of the engines. Their pool sends it anew whenever one comes or goes."""

    ready: Mapping[int, Handle] = field(default_factory=dict)  # those that have been given the weights, by index
    affinity: int = 1  # so many requests with one prompt stay together, which saves prefills and costs some balance
    fault: Exception | None = None  # if the pool has given up
    number: int = 0  # which rises with each change, since two may arrive in either order


class ReplicaLoad:
    """This counts a router's requests that one replica is answering."""

    def __init__(self) -> None:
        self.requests = 0
        self.requests_by_prompt = Counter[int]()  # by the prompt's hash

    @contextmanager
    def serving(self, prompt_hash: int) -> Iterator[None]:
        self.requests += 1
        self.requests_by_prompt[prompt_hash] += 1
        try:
            yield
        finally:
            self.requests -= 1
            self.requests_by_prompt[prompt_hash] -= 1
            if not self.requests_by_prompt[prompt_hash]:
                del self.requests_by_prompt[prompt_hash]


class EngineRouter:
    """A router is a `Sampler` over all replicas. If one dies, its requests go to another, and no episode notices."""

    def __init__(self, offset: float = 0.0) -> None:
        """Among idle replicas, it begins this share of the way in. So several routers do not all choose the first."""
        self.version = 0  # the engines have the weights of at least this step
        self._offset = offset
        self._replicas = Replicas()
        self._order: list[int] = []
        self._loads: dict[int, ReplicaLoad] = {}
        self._replica_by_episode: dict[int | None, int] = {}
        self._changed = asyncio.Event()

    def use(self, replicas: Replicas) -> None:
        if replicas.number < self._replicas.number:
            return
        self._replicas = replicas
        indices = sorted(replicas.ready)
        first = int(self._offset * len(indices))
        self._order = indices[first:] + indices[:first]
        self._loads = {index: ReplicaLoad() for index in indices} | self._loads
        self._changed.set()

    async def generate(self, request: Request) -> Completion:
        prompt_hash = hash(request.prompt_ids.tobytes())
        while True:  # ends, since each try but the last uses up one of the pool's restarts
            while (index := self._route(request, prompt_hash)) is None:
                self._changed.clear()
                await self._changed.wait()  # for a restart or its failure
            engine, version = self._replicas.ready[index], self.version
            with self._loads[index].serving(prompt_hash), suppress(WorkerDiedError):
                completion = await engine.call("generate", request)
                _check(completion, request, engine.name, version)
                return completion

    async def release(self, episode: int) -> None:
        if engine := self._replicas.ready.get(self._replica_by_episode.pop(episode, -1)):
            with suppress(WorkerDiedError):  # its pool reports and replaces it
                await engine.call("release", episode)

    def _route(self, request: Request, prompt_hash: int) -> int | None:
        replicas = self._replicas
        if replicas.fault:
            raise replicas.fault

        def cost(index: int) -> float:
            """A replica that has the prompt already is preferred, until it is `affinity` requests ahead."""
            load = self._loads[index]
            has_prompt = prompt_hash in load.requests_by_prompt
            return load.requests - (replicas.affinity - 0.5 if has_prompt else 0.0)

        index = self._replica_by_episode.get(request.episode)
        if index is None or index not in replicas.ready or not replicas.ready[index].alive:
            index = min((each for each in self._order if replicas.ready[each].alive), key=cost, default=None)
        if index is not None and request.episode is not None:
            self._replica_by_episode[request.episode] = index
        return index


def _check(completion: Completion, request: Request, engine: str, version: int) -> None:
    if (oldest := completion.versions.min(initial=version)) < version:
        raise RunError(
            f"The weight sync did not take effect: after that of step {version}, {engine} sampled "
            f"with the weights of step {oldest}. This is a fault of the engine; resume with another."
        )
    if request.sampling.return_kept_sets and completion.kept_sets is None:
        raise UserError(
            f"generation.top_p and top_k need the tokens that the sampler kept, and {engine} did "
            "not return them. Remove those keys, or choose generation=vllm, sglang or torch."
        )
    if request.sampling.return_routes and completion.routed_experts is None:
        raise UserError(
            f"policy.router_replay needs the experts of every token, and {engine} did not report "
            "them. Remove that key, or choose generation=vllm, sglang or torch."
        )
