"""The one loop. An algorithm says what it starts, what a step is, and how it validates."""

import abc
import gc
from contextlib import AsyncExitStack
from datetime import datetime
from typing import Generic, TypeVar

from rlx.artifacts.run import Run, Validate
from rlx.artifacts.run_folder import RunFolder
from rlx.builder.experiment import Experiment
from rlx.chat.format import ChatFormat
from rlx.chat.tokenizer import ModelTokenizer
from rlx.cluster.base import Cluster
from rlx.config.algorithms import AlgorithmConfig
from rlx.policy.client import PolicyClient

A = TypeVar("A", bound=AlgorithmConfig)


class Trainer(abc.ABC, Generic[A]):
    _policy: PolicyClient
    _chat_format: ChatFormat

    def __init__(self, algorithm: A, *, experiment: Experiment, folder: RunFolder, cluster: Cluster) -> None:
        self._algorithm, self._config, self._experiment = algorithm, experiment.config, experiment
        self._folder, self._cluster = folder, cluster
        self._today = datetime.fromisoformat(folder.manifest["created"])
        self._validate: Validate | None = None

    async def train(self, session: Run) -> None:
        async with AsyncExitStack() as started:
            started.push_async_callback(self._cluster.close)
            started.push_async_callback(session.close)
            micro_batches = session.state.micro_batches
            await session.interruptible(self._cluster.start(self._config, self._folder.path, micro_batches))
            await session.interruptible(self._start(session, started))
            # A large step sets off several full collections, each of which would walk all of torch and transformers.
            gc.collect()
            gc.freeze()
            started.callback(gc.unfreeze)
            await session.conclude(self._validate)
            while session.step < self._config.run.steps:
                async with self._cluster.profiling(session.step + 1):
                    await self._step(session)
                    await session.conclude(self._validate)
            await session.finish(self._deliver)

    @property
    def _tokenizer(self) -> ModelTokenizer:
        return self._chat_format.tokenizer

    @abc.abstractmethod
    async def _start(self, session: Run, started: AsyncExitStack) -> None:
        """Load the models, and call `session.restore`. Put what must be undone on `started`."""

    @abc.abstractmethod
    async def _step(self, session: Run) -> None:
        """Do a step's work, and call `session.advance`."""

    async def _deliver(self) -> None:
        with self._folder.new_model() as folder:
            await self._policy.export(folder)
            if not (folder / "tokenizer_config.json").exists():  # a user's own backend need not write a tokenizer
                self._tokenizer.pretrained.save_pretrained(folder)
