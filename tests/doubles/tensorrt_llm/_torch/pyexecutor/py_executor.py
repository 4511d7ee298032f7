import asyncio
import contextlib
import time
from types import SimpleNamespace

import torch

from tensorrt_llm._torch.pyexecutor.model_loader import ModelLoader

_PREFILL_TOKENS_A_SECOND = 2000  # so that there is a time in which a request has no token yet


class PyExecutor:
    def __init__(self, arguments):
        loader = ModelLoader()
        self.model_engine = SimpleNamespace(model=loader.load(arguments), model_loader=loader)
        self._running, self._aborted, self._in_control, self._released = 0, set(), False, set()
        self._prefixes = {}  # by first tokens: the model that filled the cache, or None if its blocks were discarded

    @contextlib.contextmanager
    def control_action(self, *, drain=True):
        assert not self._in_control, "a draining method inside a control action would never return"
        while drain and self._running:
            time.sleep(0.005)
        self._in_control = True
        try:
            yield
        finally:
            self._in_control = False

    def reset_prefix_cache(self):
        self._prefixes.clear()

    async def _answer(self, request_id, prompt_ids, parameters, stops):
        assert not self._released, "the engine's memory is released"
        model = self._prefixes.setdefault(tuple(prompt_ids[:8]), self.model_engine.model.inner)
        assert model is not None, "the reuse index points at discarded blocks"
        self._running += 1
        try:
            await asyncio.sleep(len(prompt_ids) / _PREFILL_TOKENS_A_SECOND)
            return await self._decode(model, request_id, prompt_ids, parameters, stops)
        finally:
            self._running -= 1

    async def _decode(self, model, request_id, prompt_ids, parameters, stops):
        ids, logprobs, cache = [], [], None
        generator = torch.Generator().manual_seed(parameters.seed or 0)
        while len(ids) < parameters.max_tokens:
            await asyncio.sleep(0)
            if request_id in self._aborted:
                return ids, logprobs[:-1], "cancelled"
            with torch.no_grad():
                output = model(torch.tensor([ids[-1:] or prompt_ids]), past_key_values=cache)
                logits = output.logits[0, -1].float() * self.model_engine.model.kv_scales
            id, logprob = parameters._draw(logits, generator)
            ids, logprobs, cache = [*ids, id], [*logprobs, logprob], output.past_key_values
            if id == parameters.end_id:
                return ids, logprobs, "stop"
            if stop := next((stop for stop in stops if ids[-len(stop) :] == stop), None):
                kept = len(ids) - len(stop) * (not parameters.include_stop_str_in_output)
                return ids[:kept], logprobs[:kept], "stop"
        return ids, logprobs, "length"
