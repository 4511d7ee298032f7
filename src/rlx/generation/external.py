"""What vLLM, SGLang and TensorRT-LLM have in common, as rlx drives them.

A completion may take several calls of the engine, as partial rollouts do. A pause aborts the calls in progress and
keeps their tokens, and the next call goes on from there under the new weights. So each token's version is exact, and no
cache outlives the weights that filled it. A token keeps the route of the first call that read it.
"""

import abc
import asyncio
import itertools
import os
import sys
import traceback
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from rlx.cluster.spanning import EnginePart
from rlx.config.engines import GenerationConfig
from rlx.config.sections import ModelConfig
from rlx.errors import BroadcastError, RunError, UserError, first_line
from rlx.generation.base import (
    BucketHandle,
    DeviceSharing,
    EngineCapabilities,
    WeightUpdate,
    collectives,
)
from rlx.generation.delta import DeltaBucket
from rlx.generation.host_copy import HostCopy
from rlx.generation.partial_completion import PartialCompletion
from rlx.generation.receiving import Receipt, encode_message
from rlx.generation.route_layout import RouteLayout, bad_report
from rlx.generation.span import Span
from rlx.models import pretrained
from rlx.models.device import compute_dtype
from rlx.process.subprocesses import end_with_this_process
from rlx.records import Completion, Request, Sampling, required
from rlx.routes import Routes
from rlx.seeds import derive_seed

T = TypeVar("T")
# Token ids, each with its log-probability, and then its kept set if those were asked for. An aborted call gives fewer
# tokens than were asked for, or none.
SampledTokens = Sequence[tuple[int, float] | tuple[int, float, list[int]]]

_ABORT_SECONDS = 0.1
_MAX_STOPS = 4  # strings that every engine takes; rlx still cuts at the others


@dataclass(frozen=True)
class Sampled:
    """This is the result of one call of an engine."""

    tokens: SampledTokens
    routed_experts: np.ndarray | None = None  # if they were asked for, as the engine reports them


class ExternalEngine(abc.ABC):
    """This is the base of the adapters for vLLM, SGLang and TensorRT-LLM, each of which has a process to itself.

    A subclass translates the abstract calls, and keeps no state about requests. An engine that spans nodes is built
    once on each, with its `part`. The followers among them are only started, and later killed.
    """

    def __init__(
        self,
        config: GenerationConfig,
        *,
        model: ModelConfig,
        device: str,
        sharing: DeviceSharing,
        route_layout: RouteLayout | None = None,
        part: EnginePart | None = None,
        **_: Any,
    ) -> None:
        self.config, self.model, self.device, self.sharing = config, model, device, sharing
        self.route_layout = route_layout
        self.span = Span(part) if part else None
        self.dtype = str(compute_dtype(model, torch.device(device))).removeprefix("torch.")
        self.capacity = config.max_batch_size + 1  # so that nothing queues inside it, an urgent request included
        self._version = 0
        self._names = (f"{number}." for number in itertools.count())  # the dot is there since SGLang aborts by prefix
        self._calls: dict[str, asyncio.Task[Sampled]] = {}
        self._slots = asyncio.Semaphore(config.max_batch_size)  # the queue is here, where urgent requests can pass it
        self._running = asyncio.Event()
        self._slept = False
        self._sent: dict[str, int] | None = None  # the checksums of an update in progress
        self._last_was_oversized = False  # of the buckets that went to the workers
        self._last_update: tuple[dict[str, int], list[int]] | None = None  # the last update's, and the digests after it
        self._host_copy = HostCopy(self._send_to_workers, config.tensor_parallel)

    @abc.abstractmethod
    async def launch(self) -> None: ...

    @abc.abstractmethod
    async def sample(
        self, name: str, prompt_ids: list[int], sampling: Sampling, seed: int, known_routes: int
    ) -> Sampled:
        """It may stop too late or too early: rlx cuts the tokens short, or calls it again.

        Any routes begin at the prompt's token number `known_routes`.
        """

    @abc.abstractmethod
    async def abort(self, names: list[str]) -> None:
        """Make these calls of `sample` return soon. It is repeated until they have."""

    @abc.abstractmethod
    async def pause_generation(self, *, sleep: bool) -> None:
        """Stop the engine, in which no request is in progress. With `sleep`, give up the device's memory."""

    @abc.abstractmethod
    async def wake(self) -> None: ...

    @abc.abstractmethod
    async def begin_update(self) -> None: ...

    @abc.abstractmethod
    async def receive(self, messages: list[str]) -> list[Receipt]:
        """Have each worker pass its message to its `Receiver`."""

    @abc.abstractmethod
    async def end_update(self) -> list[int]:
        """Returns each worker's `receiving.digest`."""

    @abc.abstractmethod
    async def resume_generation(self, *, slept: bool) -> None:
        """Undo `pause_generation`, with an empty cache."""

    @abc.abstractmethod
    async def close(self) -> None: ...

    async def abandon_update(self) -> None:
        """End an update that broke off, and so has only some of the weights. Another begins at once."""
        await self.end_update()

    async def unsupported_reason(self) -> str | None:
        """Say why the launched engine cannot take new weights, and the remedy. A run that sends none may use it."""
        return None

    def rendezvous_port(self) -> int:
        """Return the port at which the leader of a spanning engine expects its followers."""
        return required(self.span).port

    async def start(self, leader_port: int | None = None) -> EngineCapabilities:
        if self.span:
            self.span.join(required(leader_port))
        if os.getpgrp() == os.getpid():
            end_with_this_process()
        os.environ["DO_NOT_TRACK"] = "1"
        self._tokenizer = pretrained.load_tokenizer(self.model)
        model_config = pretrained.load_config(self.model)
        self.is_multimodal = model_config.get_text_config() is not model_config
        limit = pretrained.context_length(self.model, model_config)
        self.max_seq_len = limit if limit < 2**31 else None
        try:
            await self.launch()
        except RunError:
            raise
        except Exception as error:
            traceback.print_exc()
            name = self.config.name
            gpu = ", and that this build runs without a GPU" if self.device == "cpu" else ""
            raise UserError(
                f"generation={name} did not start: {type(error).__name__}: {first_line(error)}\nIts own output is "
                f"above. Check generation.engine_args.{name}, that it supports this model{gpu}."
            ) from None
        self._running.set()
        return EngineCapabilities(
            collectives(self.device),
            checkpoint=True,
            unsupported_reason=await self._explained(self.unsupported_reason()),
            host_collectives=collectives("cpu"),
        )

    async def generate(self, request: Request) -> Completion:
        completion = PartialCompletion(request)
        async with nullcontext() if request.urgent else self._slots:
            while not completion.finish_reason:
                while not self._running.is_set():
                    await self._running.wait()  # until `resume`, or until the driver cancels
                await self._sample_more(completion)
        return completion.finished(completion.finish_reason)

    async def release(self, episode: int) -> None:  # noqa: B027
        """The engine's prefix cache evicts by itself."""

    async def pause(self, *, sleep: bool = False) -> None:
        self._running.clear()
        self._slept = sleep
        await self._abort_and_wait(list(self._calls))
        await self._explained(self.pause_generation(sleep=sleep))

    async def sleep(self) -> None:
        await self.pause(sleep=True)

    async def load_weights(self, update: WeightUpdate) -> list[dict[str, int]]:
        if update.first or self._sent is None:
            if self._sent is not None:
                await self._load_the_rest()
                await self._explained(self.abandon_update())
            await self._explained(self.begin_update())
            self._sent = {}
        if isinstance(handle := update.buckets[0], DeltaBucket):
            return [await self._explained(self._host_copy.update(handle, update.receiver))]
        if update.is_oversized or self._last_was_oversized:  # so that the workers never hold it beside another
            await self._load_the_rest()
        self._last_was_oversized = update.is_oversized
        return await self._send_to_workers(update.buckets, update.receiver)

    async def resume(self, version: int) -> None:
        if self._sent is not None:
            await self._load_the_rest()
            self._check_effect(self._sent, await self._explained(self.end_update()))
        await self._explained(self.resume_generation(slept=self._slept))
        self._version = version
        self._sent = None
        self._running.set()

    def die(self) -> NoReturn:
        """Call this on the error that says that the engine's own processes have gone. The driver starts a new one."""
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)

    async def _send_to_workers(self, handles: list[BucketHandle], receiver: int = 0) -> list[dict[str, int]]:
        messages = [encode_message(handle, receiver + worker) for worker, handle in enumerate(handles)]
        found = []
        for receipt in await self._explained(self.receive(messages)):
            if isinstance(receipt, str):
                raise BroadcastError(receipt)
            found.append(receipt)
        required(self._sent).update(found[0])
        return found

    async def _load_the_rest(self) -> None:
        """The last bucket that has arrived may not be loaded yet."""
        await self._host_copy.loaded()
        await self._send_to_workers([None] * self.config.tensor_parallel)

    async def _sample_more(self, completion: PartialCompletion) -> None:
        request = completion.request
        done = len(completion.token_ids)
        name = next(self._names)
        version = self._version
        sampling = replace(
            request.sampling,
            max_new_tokens=request.sampling.max_new_tokens - done,
            stop=request.sampling.stop[:_MAX_STOPS],
        )
        prompt_ids = request.prompt_ids.tolist() + completion.token_ids
        seed = derive_seed(request.seed, done) % 2**31
        known_routes = len(prompt_ids) - 1 if done else request.known_routes
        self._calls[name] = sampling_call = asyncio.create_task(
            self._explained(self.sample(name, prompt_ids, sampling, seed, known_routes))
        )
        sampling_call.add_done_callback(lambda _: self._calls.pop(name))
        try:
            sampled = await asyncio.shield(sampling_call)
        except asyncio.CancelledError:
            await self._abort_and_wait([name])  # and only then give its slot up
            raise
        tokens, was_paused = sampled.tokens, not self._running.is_set() or version != self._version
        if not tokens and not was_paused:
            raise RunError(
                f"generation={self.config.name} gave no token for a prompt of {len(prompt_ids)}. Its cache may be too "
                "small for that: lower model.max_seq_len, or give it more memory in generation.engine_args."
            )
        for token in tokens:
            if not completion.finish_reason:
                kept_set = token[2] if len(token) == 3 else None
                completion.append(token[0], token[1], version, self._tokenizer, kept_set)
        if tokens and sampling.return_routes:
            of_prompt = len(prompt_ids) - 1 - known_routes  # the next row gave the first token
            routes = self._checked_routes(sampled, of_prompt + len(tokens), was_paused)
            completion.routes.append(routes[: of_prompt + len(completion.token_ids) - done])

    def _checked_routes(self, sampled: Sampled, rows: int, was_paused: bool) -> Routes:
        """Return the routes of a call, which must have so many rows. An aborted one may have more."""
        if sampled.routed_experts is None:
            raise bad_report(self.config.name, "none")
        routes = required(self.route_layout).from_all_layers(sampled.routed_experts, self.config.name)
        if len(routes) < rows or (len(routes) > rows and not was_paused):
            raise bad_report(self.config.name, f"those of {len(routes)} tokens in place of {rows}")
        return routes

    async def _abort_and_wait(self, names: Iterable[str]) -> None:
        """The driver's limit on a stall ends this, if the engine does not."""
        while calls := {name: self._calls[name] for name in names if name in self._calls}:
            await self._explained(self.abort(list(calls)))  # one that is still on its way there is missed
            await asyncio.wait(calls.values(), timeout=_ABORT_SECONDS)

    async def _explained(self, call: Awaitable[T]) -> T:
        try:
            return await call
        except RunError:
            raise
        except Exception:
            raise RunError(f"generation={self.config.name} failed:\n{traceback.format_exc()}") from None

    def _check_effect(self, sent: dict[str, int], digests: list[int]) -> None:
        """The engine fuses, splits and quantises its weights, so they cannot be compared. But they must change."""
        if self._last_update:
            sent_before, digests_before = self._last_update
            changed = sum(checksum != sent_before.get(name) for name, checksum in sent.items())
            if 10 * changed > len(sent) and any(new == old for new, old in zip(digests, digests_before, strict=True)):
                raise RunError(
                    f"The weight sync did not take effect: {changed} tensors changed, and the engine "
                    f"accepted them and kept its old weights. Use the version that `make {self.config.name}` builds."
                )
        self._last_update = sent, digests
