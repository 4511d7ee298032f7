"""Plays episodes against a Parrot, without a trainer."""

import asyncio
from pathlib import Path

from rlx import RunContext, Task
from rlx.chat.format import ChatFormat
from rlx.config.algorithms import GrpoConfig
from rlx.config.clusters import ClusterConfig
from rlx.config.rewards import RewardConfig
from rlx.config.schema import Config
from rlx.config.sections import EndpointConfig, ModelConfig, RolloutConfig
from rlx.data.loading import UNNAMED
from rlx.envs.prompts import PromptsEnv
from rlx.records import Sampling
from rlx.rewards.manager import RewardManager
from rlx.rollout.endpoint import Endpoint
from rlx.rollout.groups import GroupPlayer
from rlx.rollout.worker import RolloutWorker
from tests.support.scripted import Parrot

HI = [{"role": "user", "content": "hi"}]


class Stage:
    def __init__(self, model, texts, *, template=None, max_seq_len=None, thinking_budget=None, **rollout):
        self._sampling = Sampling(4000, 0.7, thinking_budget=thinking_budget)
        self.chat_format = ChatFormat(ModelConfig(name=model, chat_template=template, max_seq_len=max_seq_len))
        self.tokenizer = self.chat_format.tokenizer
        self.engine = Parrot(self.tokenizer.pretrained, texts)
        self._config = RolloutConfig(**{"retries": 0, **rollout})

    def group(self, play, **settings):
        return self.groups(play, **settings)[0]

    def groups(self, play, size=1, row=None, answer=None, env=None, rewards=None, tools=(), count=1):
        """One group after another, graded as a run grades them."""
        config = Config(rollout=self._config, algorithm=GrpoConfig(), cluster=ClusterConfig())
        config.rewards = {name: RewardConfig(**keys) for name, keys in (rewards or {}).items()}
        reward_manager = RewardManager(config, {UNNAMED: env or PromptsEnv()})

        async def main():
            endpoint = Endpoint(EndpointConfig(max_request_mb=1), "tiny")
            worker = RolloutWorker(play, self.engine, self.chat_format, endpoint, self._config, reward_manager)
            episodes = GroupPlayer(worker, self.chat_format, self._config, reward_manager)
            task, sampling = Task("t", "test", HI, answer, row or {}, "here", tools=tools), self._sampling
            try:
                if env:
                    env.check(task)
                    await env.start(RunContext(Path.cwd(), None))
                await reward_manager.start_processes()
                await reward_manager.start_graders(self.tokenizer, config, None, None, ())
                return [await episodes.play_group(task, epoch, size, sampling, 0) for epoch in range(count)]
            finally:
                await endpoint.close()
                await reward_manager.close()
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
            parts = [
                ("«{}»" if trained else "{}").format(self.tokenizer.pretrained.decode(id)) for id, trained in marks
            ]
            texts.append("".join(parts).replace("»«", ""))
        return texts
