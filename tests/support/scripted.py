"""Engines that say what a script tells them, since a tiny random model calls no tool by itself."""

import asyncio
import random
import time

import numpy as np

from rlx.generation.torch.engine import TorchEngine
from rlx.records import Completion
from tests.support import scripts


class ScriptedEngine(TorchEngine):
    """The real engine, with its real cache and the model's real log-probabilities. Only the draw is replaced."""

    def __init__(self, config, script, pause=0.0, **context):
        super().__init__(config, **context)
        self._script = getattr(scripts, script)
        self._pause = pause

    def _draw(self, logits, answers):
        time.sleep(self._pause)
        for answer in answers:
            if not answer.token_ids:
                prompt = self._tokenizer.decode(answer.request.prompt_ids)
                text = self._script(prompt, random.Random(answer.request.seed))
                answer.lines = self._tokenizer.encode(text + self._tokenizer.eos_token)
        tokens = [answer.lines[len(answer.token_ids)] for answer in answers]
        rows = zip(logits, answers, tokens, strict=True)
        return tokens, [(row / (a.request.sampling.temperature or 1)).log_softmax(0)[t].item() for row, a, t in rows]


class Parrot:
    """No model at all: it says these texts in turn."""

    def __init__(self, tokenizer, texts):
        self._tokenizer, self._texts = tokenizer, iter(texts)
        self.requests, self.running = [], asyncio.Event()
        self.running.set()

    async def generate(self, request):
        self.requests.append(request)
        text = next(self._texts)
        await self.running.wait()
        if isinstance(text, Exception):
            raise text
        whole = self._tokenizer.encode(text + "<|end|>")
        token_ids = np.array(whole[: request.sampling.max_new_tokens], np.int32)
        reason = "stop" if len(token_ids) == len(whole) else "length"
        return Completion(token_ids, -np.ones(len(token_ids), np.float32), 0 * token_ids, reason)

    async def release(self, episode):
        self.released = episode
