"""`algorithm=sft`, `dpo` and `rm`: steps over written answers, with no engine."""

import abc
import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from rlx.algorithms.supervised import DpoLoss, RewardLoss, SftLoss
from rlx.artifacts.checkpoints import POLICY
from rlx.artifacts.run import Run
from rlx.chat.format import ChatFormat
from rlx.chat.targets import judged_sequence, written_sequences
from rlx.config.algorithms import DpoConfig, RmConfig, SftConfig, SupervisedConfig
from rlx.data.mixture import Tasks
from rlx.data.order import Order, TooLong
from rlx.errors import UserError
from rlx.policy.base import Loss
from rlx.policy.client import PolicyClient
from rlx.records import Batch, Message, Metrics, Task, TokenSequence, Tool, TrainingSample
from rlx.trainers.base import Trainer
from rlx.trainers.update import lr_share

S = TypeVar("S", bound=SupervisedConfig)

_REMEDY = "Raise model.max_seq_len, and for a masked model generation.max_new_tokens, or shorten the rows."


class SupervisedTrainer(Trainer[S]):
    @abc.abstractmethod
    def _loss(self, samples: Sequence[TrainingSample]) -> Loss: ...

    def _sequences(self, prompt: list[Message], rest: list[Message], tools: list[Tool]) -> list[TokenSequence]:
        return written_sequences(self._chat_format, [*prompt, *rest], len(prompt), tools)

    async def _start_policies(self) -> PolicyClient:
        return await self._cluster.start_policy()

    async def _with_references(self, samples: list[TrainingSample]) -> list[TrainingSample]:
        return samples

    async def _start(self, session: Run, started: AsyncExitStack) -> None:
        config, data = self._config, self._experiment.data
        assert data.train is not None
        self._chat_format = ChatFormat(config.model, self._today)
        self._order = Order(data.train, config.run.seed, config.data.shuffle)
        self._cursor, self._too_long = self._order.cursor_of(session.state.data), TooLong(self._order, _REMEDY)
        self._policy = await self._start_policies()
        await session.restore({POLICY: self._policy})
        self._held_out: list[TrainingSample] = []
        self._members: dict[str, list[int]] = {}  # of those, by the start of their metrics' names
        if data.validation:
            self._validate = partial(self._validation, data.validation)

    async def _step(self, session: Run) -> None:
        samples, ledger = await session.interruptible(self._next_samples())
        lr = self._config.optim.lr * lr_share(self._config, session.step, 1)
        with session.timing("train"):
            batch = Batch(await self._with_references(samples), seed=session.step + 1)
            scores = await self._policy.accumulate(batch, self._loss(samples))
            norm = await self._policy.step(lr)
        self._cursor += len(ledger)
        self._folder.ledger.append({"step": session.step + 1, **entry} for entry in ledger)
        metrics = {f"train/{name}": value for name, value in scores.sums.items()} | {
            "train/grad_norm": norm,
            "train/lr": lr,
            "train/epoch": ledger[-1]["epoch"],
            "train/too_long_prompts": len(ledger) - len(samples),
            "tokens/trained": sum(sample.trained_tokens for sample in samples),
            "tokens/computed": scores.tokens_computed,
        }
        session.advance(metrics, self._order.state(self._cursor))

    async def _next_samples(self) -> tuple[list[TrainingSample], list[dict[str, Any]]]:
        """A step's, and how each task from the cursor on ends."""
        samples: list[TrainingSample] = []
        ledger: list[dict[str, Any]] = []
        while len(samples) < self._algorithm.prompts_per_step:
            epoch, task = self._order.at(self._cursor + len(ledger))
            sample = await self._sample(task)
            self._too_long.note(task, fits=sample is not None)
            samples += [sample] if sample else []
            ledger.append({"epoch": epoch, "task_id": task.id, "outcome": "trained" if sample else "too_long"})
        return samples, ledger

    async def _sample(self, task: Task) -> TrainingSample | None:
        """None if it is too long: cutting an answer short would teach the model not to end."""
        await asyncio.sleep(0)  # so that a signal is heard
        try:
            sides = [self._sequences(task.messages, rest, list(task.tools)) for rest in task._continuations]
        except (UserError, ValueError) as error:
            raise UserError(f"{task.origin}: {error}") from None
        sequences = list(itertools.chain(*sides))
        if not all(map(self._fits, sequences)):
            return None
        chosen_tokens = TrainingSample(sides[0]).trained_tokens if self._algorithm.pairs else None
        return TrainingSample(sequences, chosen_tokens=chosen_tokens)

    def _fits(self, sequence: TokenSequence) -> bool:
        return len(sequence.token_ids) <= self._tokenizer.max_seq_len

    async def _validation(self, tasks: Tasks, step: int) -> Metrics:
        places, size = self._config.validation.places(len(tasks)), self._algorithm.prompts_per_step
        if not self._held_out:
            await self._prepare_validation(tasks[place] for place in places)
        losses = {prefix: self._loss([self._held_out[n] for n in members]) for prefix, members in self._members.items()}
        scores: list[torch.Tensor] = []
        for start in range(0, len(self._held_out), size):
            scores += map(torch.tensor, (await self._policy.score(Batch(self._held_out[start : start + size]))).values)
        sums = Counter[str]()
        for prefix, members in self._members.items():
            for start in range(0, len(members), size):
                batch = members[start : start + size]
                _, figures = losses[prefix]([scores[n] for n in batch], [self._held_out[n] for n in batch])
                sums.update({f"{prefix}/{name}": float(value) for name, value in figures.items()})
        return dict(sums) | {"val/too_long_prompts": len(places) - len(self._held_out)}

    async def _prepare_validation(self, tasks: Iterable[Task]) -> None:
        fitting: list[TrainingSample] = []
        members: dict[str, list[int]] = defaultdict(list)
        for task in tasks:
            if (sample := await self._sample(task)) is None:
                continue
            members["val"].append(len(fitting))
            if task.env in self._config.data.sources:
                members[f"val/env/{task.env}"].append(len(fitting))
            if task._benchmark:
                members[f"val/benchmark/{task._benchmark}"].append(len(fitting))
            fitting.append(sample)
        if not fitting:
            raise UserError(f"Every validation row is too long. {_REMEDY}")
        held_out, size = [], self._algorithm.prompts_per_step
        for start in range(0, len(fitting), size):
            held_out += await self._with_references(fitting[start : start + size])
        self._held_out, self._members = held_out, members


class SftTrainer(SupervisedTrainer[SftConfig]):
    def _loss(self, samples: Sequence[TrainingSample]) -> Loss:
        return SftLoss(sum(sample.trained_tokens for sample in samples))

    def _sequences(self, prompt: list[Message], rest: list[Message], tools: list[Tool]) -> list[TokenSequence]:
        if self._algorithm.train_on == "last":
            prompt, rest = [*prompt, *rest[:-1]], rest[-1:]
        sequences = super()._sequences(prompt, rest, tools)
        if not self._config.model.masked:
            return sequences
        return [self._on_canvas(own, span) for own in sequences for span in own.answers()]

    def _on_canvas(self, sequence: TokenSequence, answer: slice) -> TokenSequence:
        """A masked model learns where to stop from the end marks that fill the rest of its canvas."""
        end = min(answer.start + self._config.generation.max_new_tokens, self._tokenizer.max_seq_len)
        token_ids = np.pad(sequence.token_ids[: answer.stop], (0, max(end - answer.stop, 0)), "edge")
        return TokenSequence(token_ids, np.arange(len(token_ids)) >= answer.start)

    def _fits(self, sequence: TokenSequence) -> bool:
        beyond = self._config.model.masked and sequence.loss_mask.sum() > self._config.generation.max_new_tokens
        return not beyond and super()._fits(sequence)


class DpoTrainer(SupervisedTrainer[DpoConfig]):
    def _loss(self, samples: Sequence[TrainingSample]) -> Loss:
        algorithm, chosen = self._algorithm, sum(sample.chosen_tokens or 0 for sample in samples)
        return DpoLoss(len(samples), chosen, algorithm.beta, algorithm.length_normalize, algorithm.sft_weight)

    async def _start_policies(self) -> PolicyClient:
        self._reference = await self._cluster.start_policy(frozen=True)
        return await super()._start_policies()

    async def _with_references(self, samples: list[TrainingSample]) -> list[TrainingSample]:
        scores = (await self._reference.score(Batch(samples))).values
        return [replace(sample, reference_logprobs=row) for sample, row in zip(samples, scores, strict=True)]


class RmTrainer(SupervisedTrainer[RmConfig]):
    def _loss(self, samples: Sequence[TrainingSample]) -> Loss:
        return RewardLoss(len(samples))

    def _sequences(self, prompt: list[Message], rest: list[Message], tools: list[Tool]) -> list[TokenSequence]:
        return [judged_sequence(self._chat_format, [*prompt, *rest], tools)]

    async def _start_policies(self) -> PolicyClient:
        return await self._cluster.start_policy(scalar=True)
