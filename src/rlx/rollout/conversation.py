"""The model's side of one episode, whether the environment speaks to it directly or through the endpoint."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import numpy as np

from rlx.chat.format import ChatFormat
from rlx.errors import RunError
from rlx.records import Completion, Episode, KeptSets, Reply, Request, Sampling, Tool, ToolCall
from rlx.rollout.thinking import generate_within_budget
from rlx.rollout.transcript import Prompt, Transcript, Turn, sequence_of
from rlx.rollout.watchdog import Watchdog
from rlx.seeds import derive_seed

_ALWAYS_RENDERED = 10_000  # messages and tools, since a template may leave some out


class PromptTooLongError(Exception):
    """An episode's first prompt leaves no room for an answer."""


class Conversation:
    """A conversation samples the model's turns in one episode, within its limits, and makes the trajectory of them."""

    def __init__(
        self,
        generate: Callable[[Request], Awaitable[Completion]],
        chat_format: ChatFormat,
        sampling: Sampling,
        *,
        seed: int,
        max_turns: int,
        watchdog: Watchdog,
    ) -> None:
        self.transcript = Transcript(chat_format)
        self.watchdog = watchdog
        self._generate = generate
        self._chat_format = chat_format
        self._sampling = sampling
        self._max_seq_len = chat_format.tokenizer.max_seq_len
        self._seed = seed
        self._max_turns = max_turns
        self._requests = 0
        self.asking = 0  # requests in progress
        self._refused = False  # a request met the limit on turns or on the context
        self._fault: RunError | None = None
        self._turn_rewards: dict[int, float] = {}  # by the turn's number
        self.invalid_request: str | None = None  # why the endpoint could not answer the latest request

    def has_room(self, prompt: Prompt) -> bool:
        """Return whether there are turns and context left for an answer. If not, the episode counts as truncated."""
        has_room = len(prompt.token_ids) < self._max_seq_len and self._requests < self._max_turns
        self._refused |= not has_room
        return has_room

    def has_room_for_items(self, count: int) -> bool:
        """Return whether so many messages and tools can fit, without rendering them. Each needs a token at least."""
        has_room = count <= max(self._max_seq_len, _ALWAYS_RENDERED)
        self._refused |= not has_room
        return has_room

    async def answer(
        self,
        prompt: Prompt,
        *,
        may_call_tools: bool = True,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Turn | None:
        """Samples the next turn. Returns None if the episode has used up its turns or its context."""
        if not self.has_room(prompt):
            return None
        tools = prompt.context.tools if may_call_tools else ()
        room = self._max_seq_len - len(prompt.token_ids)
        limit = min(room, self._sampling.max_new_tokens, max_new_tokens or room)
        sampling = replace(self._sampling, max_new_tokens=limit, stop=(*self._sampling.stop, *stop))
        number = self._requests
        self._requests += 1
        seed = derive_seed(self._seed, number)
        request = Request(prompt.token_ids, sampling, seed, episode=self._seed, known_routes=prompt.known_routes)
        self.asking += 1
        try:
            if tools:
                self._chat_format.require_tools()
            with self.watchdog.paused():
                completion = await generate_within_budget(
                    self._generate, request, self._chat_format, prompt.start.answer_so_far, bool(tools)
                )
                completion = replace(completion, limit=limit)
        except RunError as fault:  # kept, since an agent on the endpoint sees only a status code
            self._fault = fault
            raise
        finally:
            self.asking -= 1
        turn = Turn(number, prompt, completion, self._reply(prompt, request, completion, tools))
        self.transcript.add(turn)
        return turn

    def _reply(self, prompt: Prompt, request: Request, completion: Completion, tools: Sequence[Tool]) -> Reply:
        after = prompt.token_ids if prompt.prefill else None
        text = self._chat_format.text_of(completion.token_ids, request.sampling.stop, after)
        is_complete = completion.finish_reason == "stop"
        parsed = self._chat_format.parse(prompt.start.answer_so_far + text, tools if is_complete else ())
        # Nine letters and digits, which is all that Mistral's template takes.
        calls = [ToolCall(f"{derive_seed(request.seed, n):016x}"[-9:], *call) for n, call in enumerate(parsed.calls)]
        return Reply(
            text,
            completion.finish_reason,
            parsed.content,
            tuple(calls),
            parsed.reasoning,
            parsed.answer,
            generated_tokens=len(completion.logprobs),
        )

    def add_reward(self, reply: Reply | None, value: float) -> None:
        """Add to the reward of the turn that gave this reply.

        None is the answer that the episode had no room for. Its reward goes to the last turn, which used up the room.
        """
        numbers = (turn.number for turn in reversed(self.transcript.turns) if reply is None or turn.reply is reply)
        if (number := next(numbers, None)) is None:
            raise ValueError("chat.reward takes a reply that chat.complete returned in this episode, and not a copy.")
        self._turn_rewards[number] = self._turn_rewards.get(number, 0.0) + value

    def check(self) -> None:
        """Raise what ended the episode, if that was not the environment's doing."""
        if self._fault:
            raise self._fault
        if self._refused and not self._requests:
            raise PromptTooLongError

    def episode(self) -> Episode:
        if not (chains := self.transcript.branches()):
            raise RuntimeError("The episode ended without an answer from the model, so there is nothing to train on.")
        completions = [turn.completion for chain in chains for turn in chain]
        last = self.transcript.turns[-1]
        cut_off = any(completion.finish_reason == "length" for completion in completions)
        numbers = {turn.number: index for index, turn in enumerate(self.transcript.turns)}
        return Episode(
            sequences=list(map(sequence_of, chains)),
            logprobs=_joined([completion.logprobs for completion in completions]),
            versions=np.unique(_joined([completion.versions for completion in completions])),
            messages=self.transcript.messages(),
            turns=len(completions),
            finish_reason="length" if self._refused or cut_off else "stop",
            # An episode that ran out of turns or context while it was still calling tools gave no answer.
            completion="" if self._refused and last.reply.tool_calls else last.start.answer_so_far + last.reply.text,
            prompt_messages=self.transcript.first_answer(),
            turn_lengths=[[len(each.logprobs), each.limit - len(each.forced)] for each in completions],
            thinking_budget_hit=any(each.forced for each in completions) if self._sampling.thinking_budget else None,
            kept_sets=KeptSets.concatenate([completion.kept_sets for completion in completions]),
            turn_rewards=[self._turn_rewards.get(number, 0.0) for number in numbers] if self._turn_rewards else (),
            turn_order=[numbers[turn.number] for chain in chains for turn in chain],
        )


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Return the arrays as one.

    A lone array is not copied, since in a large step that comes to hundreds of megabytes.
    """
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
