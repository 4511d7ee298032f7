"""An episode's line to the model. It speaks in messages and remembers in tokens."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from rlx.models.codec import Codec
from rlx.records import Completion, FinishReason, Ints, Message, Request, Reward, Sampling, TokenSequence, Trajectory
from rlx.rollout.watchdog import Watchdog
from rlx.seeds import derive_seed


class PromptTooLongError(Exception):
    """An episode's first prompt leaves no room for an answer."""


@dataclass(frozen=True, slots=True)
class Reply:
    """One answer of the model."""

    text: str
    finish_reason: FinishReason  # "length" if a token limit cut it off

    @property
    def message(self) -> Message:
        """The answer as a message, to append to a conversation."""
        return {"role": "assistant", "content": self.text}


class Chat:
    """rlx makes one for each episode. Whatever the model says through it is trained on, as it was sampled."""

    def __init__(
        self,
        generate: Callable[[Request], Awaitable[Completion]],
        codec: Codec,
        sampling: Sampling,
        seed: int,
        watchdog: Watchdog,
    ) -> None:
        self._generate, self._codec, self._sampling, self._seed = generate, codec, sampling, seed
        self._watchdog = watchdog
        self._requests = 0
        self._turns: list[tuple[Ints, Completion]] = []
        self._messages: list[Message] = []
        self._finish_reason: FinishReason = "stop"

    async def complete(self, messages: list[Message]) -> Reply:
        """The model's answer to a conversation. If that has outgrown the context, the answer is empty and cut off."""
        prompt_ids = self._codec.encode(messages)
        room = self._codec.max_seq_len - len(prompt_ids)
        if room <= 0 and not self._turns:
            raise PromptTooLongError
        if room <= 0:
            self._finish_reason = "length"
            return Reply("", "length")
        sampling = replace(self._sampling, max_new_tokens=min(room, self._sampling.max_new_tokens))
        request = Request(prompt_ids, sampling, derive_seed(self._seed, self._requests))
        self._requests += 1
        with self.waiting():
            completion = await self._generate(request)
        reply = Reply(self._codec.decode(completion.token_ids, sampling.stop), completion.finish_reason)
        self._turns.append((prompt_ids, completion))
        self._messages = [*map(dict, messages), reply.message]
        self._finish_reason = reply.finish_reason
        return reply

    def waiting(self) -> AbstractContextManager[None]:
        """Time inside this block does not count towards `rollout.timeout`. For queues with a limit of their own."""
        return self._watchdog.paused()

    def _trajectory(self, reward: Reward) -> Trajectory:
        """A turn joins the previous sequence if its prompt extends that token for token, and else starts a branch."""
        sequences: list[TokenSequence] = []
        for prompt_ids, completion in self._turns:
            token_ids = np.concatenate([prompt_ids, completion.token_ids])
            loss_mask = np.arange(len(token_ids)) >= len(prompt_ids)
            if sequences and np.array_equal(sequences[-1].token_ids, prompt_ids[: len(sequences[-1].token_ids)]):
                earlier = sequences.pop().loss_mask
                loss_mask[: len(earlier)] = earlier
            sequences.append(TokenSequence(token_ids, loss_mask))
        if not sequences:
            raise RuntimeError("The episode ended without an answer from the model. Await chat.complete() in play().")
        logprobs = np.concatenate([completion.logprobs for _, completion in self._turns])
        versions = np.concatenate([completion.versions for _, completion in self._turns])
        return Trajectory(sequences, logprobs, versions, self._messages, self._finish_reason, reward)
