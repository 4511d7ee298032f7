"""`generation=torch`: continuous batching over the transformers model itself, on a CPU or a GPU."""

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from rlx.config.diffusion import Diffusion
from rlx.config.engines import GenerationConfig
from rlx.config.sections import ModelConfig
from rlx.errors import DeviceMemoryError, RunError
from rlx.generation.base import EngineCapabilities, WeightUpdate, checksums, collectives
from rlx.generation.delta import DeltaBucket
from rlx.generation.receiving import Receiver
from rlx.generation.torch.decoder import Decoder, SharedPromptDecoder
from rlx.generation.torch.history import Histories
from rlx.generation.torch.masked import MaskedDecoder
from rlx.generation.torch.plain_decoder import PlainDecoder
from rlx.generation.torch.running_completion import RunningCompletion
from rlx.generation.torch.sampler import restrict_to_kept_sets, sample
from rlx.models import pretrained
from rlx.models.base import Model
from rlx.models.causal_lm import CausalLM
from rlx.models.device import compute, compute_dtype, free_memory, use_device
from rlx.models.masked_lm import MaskedLM
from rlx.process.calls import call
from rlx.records import Completion, Request

log = logging.getLogger(__name__)


class TorchEngine:
    """This is the `Engine` of `generation=torch`. It runs a decoding loop for as long as it has requests."""

    def __init__(
        self,
        config: GenerationConfig,
        *,
        model: ModelConfig,
        device: str,
        shared: Model | None,
        diffusion: Diffusion | None = None,
        reports_routes: bool = False,
        **_: object,
    ) -> None:
        self._config, self._model_config, self._device = config, model, use_device(device)
        self._diffusion = diffusion
        self._reports_routes = reports_routes
        self.model = shared
        self._version = self._sleeps = 0
        # Both are lowered when memory runs out, and go back to the usual ones for later work.
        self._histories = Histories(config.max_cached_tokens)
        self._batch_size = config.max_batch_size
        self._usual_cached_tokens, self._usual_batch_size = config.max_cached_tokens, config.max_batch_size
        self._waiting: deque[RunningCompletion] = deque()
        self._weights = asyncio.Lock()  # held for one token of the batch, or from `pause` to `resume`
        self._loop: asyncio.Task[None] | None = None
        self._receiver = Receiver()

    async def start(self) -> EngineCapabilities:
        self._tokenizer = pretrained.load_tokenizer(self._model_config)
        self.model = self.model or await compute(self._load_model)
        if self._reports_routes:
            await compute(self.model.require_routes, "policy.router_replay")
        return EngineCapabilities(collectives(self._device.type), host_collectives=collectives("cpu"))

    def _load_model(self) -> Model:
        dtype = compute_dtype(self._model_config, self._device)
        model_class = MaskedLM if self._diffusion else CausalLM
        return model_class(model_class.load(self._model_config, self._device, dtype), self._model_config)

    async def generate(self, request: Request) -> Completion:
        completion = RunningCompletion(request)
        if request.urgent:
            self._waiting.appendleft(completion)
        else:
            self._waiting.append(completion)
        if self._loop is None or self._loop.done():  # it starts a turn later, so a burst of requests is one batch
            self._loop = asyncio.create_task(self._run())
        return await completion.result

    async def release(self, episode: int) -> None:
        self._histories.drop(episode)

    async def pause(self) -> None:
        await self._weights.acquire()

    async def sleep(self) -> None:
        await self.pause()
        self._sleeps += 1
        self._histories.clear()
        await compute(self._replace_weights, lambda old: old.new_zeros(()).expand(old.shape))
        await compute(free_memory, self._device)

    async def wake(self) -> None:
        await compute(self._replace_weights, lambda old: old.new_empty(old.shape))

    async def load_weights(self, update: WeightUpdate) -> list[dict[str, int]]:
        handle = update.buckets[0]
        if isinstance(handle, DeltaBucket):  # the model itself is the baseline
            changes = await call(self._receiver.fetch, handle.changes, torch.device("cpu"), update.receiver)
            return [await compute(handle.apply, changes, self._weight)]
        bucket = await call(self._receiver.fetch, handle, self._device, update.receiver, self._weight)
        return [await compute(self._copy_weights, bucket)]

    async def resume(self, version: int) -> None:
        self._version = version
        self._histories = Histories(self._usual_cached_tokens)
        self._batch_size = self._usual_batch_size
        self._weights.release()

    async def close(self) -> None:
        if self._loop:
            self._loop.cancel()
            await asyncio.wait([self._loop])
        self._receiver.close()
        self.model = None

    async def _run(self) -> None:
        """Decode until no request is left. The caches go with the decoder, which leaves the memory to training."""
        advance, sleeps = self._new_decoding(), self._sleeps
        self._batch_size = self._usual_batch_size
        running: list[RunningCompletion] = []
        try:
            while running or self._waiting:
                async with self._weights:
                    if sleeps != self._sleeps:  # the weights have moved, and recorded graphs point at the old ones
                        advance, sleeps = self._new_decoding(), self._sleeps
                    while self._waiting and len(running) < self._batch_size:
                        completion = self._waiting.popleft()
                        completion.begin(self._version, self._histories.take(completion.request))
                        running.append(completion)
                    running = [completion for completion in running if not completion.result.done()]
                    if running:
                        try:
                            await compute(advance, running)
                        except DeviceMemoryError as error:
                            self._use_less_memory(running, error)
                            advance, running = self._new_decoding(), []
                    for completion in running:
                        if completion.finish_reason and not completion.result.done():
                            completion.result.set_result(completion.finished(completion.finish_reason))
                            if completion.history:
                                self._histories.keep(completion.request, completion.history)
                running = [completion for completion in running if not completion.result.done()]
        except Exception as error:
            failure = (
                error if isinstance(error, RunError) else RunError(f"The engine failed:\n{traceback.format_exc()}")
            )
            for completion in (*running, *self._waiting):
                if not completion.result.done():
                    completion.result.set_exception(failure)
            self._waiting.clear()

    def _use_less_memory(self, running: list[RunningCompletion], error: DeviceMemoryError) -> None:
        """Halve the batch and the kept histories. The completions begin again, and their seeds give the same draws."""
        if len(running) == 1 and not self._histories.max_tokens:
            raise DeviceMemoryError(
                f"The engine ran out of memory with a single answer: {error}\nLower model.max_seq_len or "
                "generation.max_new_tokens, or spread the model with generation=vllm and generation.tensor_parallel."
            )
        self._histories = Histories(self._histories.max_tokens // 2 if len(running) > 1 else 0)
        self._batch_size = max(len(running) // 2, 1)
        # A full batch would fail again at each step. A few long completions at a step's end say nothing about the next.
        if len(running) > max(self._usual_batch_size // 2, 1):
            self._usual_cached_tokens, self._usual_batch_size = self._histories.max_tokens, self._batch_size
        log.warning(
            "The engine ran out of memory with %d answers. It goes on with generation.max_batch_size=%d and "
            "generation.max_cached_tokens=%d.",
            len(running),
            self._batch_size,
            self._histories.max_tokens,
        )
        for completion in reversed(running):
            completion.restart()
            self._waiting.appendleft(completion)

    def _new_decoding(self) -> Callable[[list[RunningCompletion]], None]:
        """Returns a function that takes each of the running completions a step further."""
        if isinstance(self.model, MaskedLM):
            assert self._diffusion is not None
            unmasking = MaskedDecoder(self.model, self._diffusion, self._tokenizer, self._draw)
            return lambda completions: unmasking.advance(completions, self._version)
        assert isinstance(self.model, CausalLM)
        decoder_class = SharedPromptDecoder if self.model.decodes_in_batches else PlainDecoder
        decoder = decoder_class(self.model, self._reports_routes)
        return lambda completions: self._advance(decoder, completions)

    @torch.no_grad()
    def _advance(self, decoder: Decoder, completions: list[RunningCompletion]) -> None:
        settings = [completion.request.sampling for completion in completions]
        logits, kept_sets = restrict_to_kept_sets(decoder.next_logits(completions), settings)
        drawn = self._draw(logits, completions)
        for completion, token_id, logprob, kept_set in zip(completions, *drawn, kept_sets, strict=True):
            completion.append(token_id, logprob, self._version, self._tokenizer, kept_set)
            current = completion.prompt_key[0] == self._version  # the next turn must not build on older weights
            if (
                completion.finish_reason
                and current
                and self._histories.has_room(completion.request, len(completion.token_ids))
            ):
                completion.history = decoder.history(completion)

    def _draw(self, logits: Tensor, completions: list[RunningCompletion]) -> tuple[list[int], list[float]]:
        settings = [completion.request.sampling for completion in completions]
        return sample(logits, settings, [completion.random.random() for completion in completions])

    def _weight(self, name: str) -> Tensor:
        assert self.model is not None
        return self.model.module.get_parameter_or_buffer(name)

    @torch.no_grad()
    def _copy_weights(self, bucket: dict[str, Tensor]) -> dict[str, int]:
        parameters = {name: self._weight(name) for name in bucket}
        for name, tensor in bucket.items():
            if tensor.data_ptr() != parameters[name].data_ptr():  # unless it was received in place
                parameters[name].copy_(tensor)
        return checksums(parameters)  # which also waits for a GPU to finish the copies

    def _replace_weights(self, new: Callable[[Tensor], Tensor]) -> None:
        assert self.model is not None
        for parameter in self.model.module.parameters():
            parameter.data = new(parameter.data)
