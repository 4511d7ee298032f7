"""An engine that proves how many episodes are in progress at once."""

import asyncio
import random
import resource
from pathlib import Path

import numpy as np

from rlx.generation.torch.engine import TorchEngine
from rlx.records import Completion
from tests.support import scripts


class CrowdEngine(TorchEngine):
    """Answers nobody until `crowd` requests wait together, and then by a script. Writes the most that ever waited."""

    def __init__(self, config, crowd, **context):
        super().__init__(config, **context)
        self._crowd, self._is_complete = crowd, asyncio.Event()
        self._episodes, self._most = set(), 0

    async def generate(self, request):
        self._episodes.add(request.episode)
        self._most = max(self._most, len(self._episodes))
        if len(self._episodes) >= self._crowd:
            self._is_complete.set()
        await self._is_complete.wait()
        text = scripts.gym(self._tokenizer.decode(request.prompt_ids), random.Random(request.seed))
        token_ids = np.array(self._tokenizer.encode(text + "<|end|>"), np.int32)
        return Completion(token_ids, -np.ones(len(token_ids), np.float32), 0 * token_ids, "stop")

    async def release(self, episode):
        self._episodes.discard(episode)

    async def close(self):
        Path("most_at_once").write_text(str(self._most))
        await super().close()


def limit_open_files(soft, hard=None):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard or resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
