"""Plays episodes against a Parrot, without a trainer."""

import asyncio
from pathlib import Path

from rlx import RunContext, Task
from rlx.config.sections import EndpointConfig, ModelConfig, RolloutConfig
from rlx.models.codec import Codec
from rlx.records import Sampling
from rlx.rollout.endpoint import Endpoint
from rlx.rollout.episodes import Episodes
from tests.support.scripted import Parrot

HI = [{"role": "user", "content": "hi"}]


class Stage:
    def __init__(self, model, texts, *, template=None, max_seq_len=None, **rollout):
        self.codec = Codec(ModelConfig(name=model, chat_template=template, max_seq_len=max_seq_len))
        self.engine = Parrot(self.codec.tokenizer, texts)
        self._config = RolloutConfig(**{"retries": 0, **rollout})

    def group(self, play, size=1, row=None, answer=None, env=None):
        async def main():
            endpoint = Endpoint(EndpointConfig(max_request_mb=1), "tiny")
            episodes = Episodes(play, self.engine, self.codec, endpoint, self._config)
            task, sampling = Task("t", "test", HI, answer, row or {}, "here"), Sampling(4000, 0.7)
            if env:
                env.check(task)
                await env.start(RunContext(Path.cwd(), None))
            try:
                return await episodes.play_group(task, 0, size, sampling, 0)
            finally:
                await endpoint.close()
                if env:
                    await env.close()

        return asyncio.run(main())

    def trajectory(self, play, **settings):
        group = self.group(play, **settings)
        assert not group.failures
        return group.trajectories[0]

    def marked(self, trajectory):
        """Each sequence's text, with its trained parts in «»."""
        texts = []
        for sequence in trajectory.sequences:
            marks = zip(sequence.token_ids, sequence.loss_mask, strict=True)
            parts = [("«{}»" if trained else "{}").format(self.codec.tokenizer.decode(id)) for id, trained in marks]
            texts.append("".join(parts).replace("»«", ""))
        return texts
