"""How an environment talks to the model."""

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING

from rlx.records import Address, GroupMember, Message, Reply, Row, Split, ToolCall, ToolOrFunction
from rlx.rollout.scores import checked_number

if TYPE_CHECKING:  # every child process imports this module, through the package
    from rlx.rollout.conversation import Conversation
    from rlx.rollout.endpoint import Endpoint
    from rlx.rollout.tools import Toolbox

_NO_ANSWER = Reply("", "length", "")


class Chat:
    """A chat is one episode's access to the model. Whatever the model says through it is trained on, as sampled."""

    def __init__(
        self,
        conversation: "Conversation",
        endpoint: "Endpoint",
        member: GroupMember,
        *,
        row: Row | None = None,
        step: int = 0,
        split: Split = "train",
    ) -> None:
        self.step = step  # the training steps that were done when the episode began
        self.split = split
        self._row = row or {}
        self._conversation = conversation
        self._endpoint = endpoint
        self._member = member

    async def complete(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolOrFunction] = (),
        *,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Reply:
        """Return the model's answer. Once the episode is out of turns or of context, that is empty and cut off.

        A last message of the assistant is a prefill: the model goes on from its end, and the reply begins with it.
        A tool is a Python function or a schema. `max_new_tokens` lowers the run's limit for this turn, and `stop`
        adds to the run's stop strings.
        """
        limit, stop_strings = _checked_limit(max_new_tokens), _checked_stop(stop)
        schemas = self._toolbox.schemas(tools) if tools else ()
        transcript = self._conversation.transcript
        if messages and messages[-1]["role"] == "assistant":
            prompt = transcript.prefilled(transcript.prompt(messages[:-1], schemas), messages[-1])
        else:
            prompt = transcript.prompt(messages, schemas)
        turn = await self._conversation.answer(prompt, max_new_tokens=limit, stop=stop_strings)
        self._conversation.check()
        return turn.reply if turn else _NO_ANSWER

    async def run_tools(self, calls: Sequence[ToolCall], tools: Sequence[ToolOrFunction]) -> list[Message]:
        """Run a reply's `tool_calls` in order, and return the messages that answer them.

        Those show the model wrong arguments, an unknown tool, and a tool's ToolError. Any other error is raised.
        """
        return await self._toolbox.run(calls, tools)

    def reward(self, reply: Reply, value: float) -> None:
        """Reward one turn. That adds to the episode's reward, and counts for this turn and the earlier ones only."""
        self._conversation.add_reward(None if reply is _NO_ANSWER else reply, checked_number(value))

    async def address(self) -> Address:
        """Return where a client of OpenAI's or Anthropic's API reaches this episode, until the episode ends."""
        return await self._endpoint.admit(self._conversation)

    def waiting(self) -> AbstractContextManager[None]:
        """Time inside this block does not count towards `rollout.timeout`. It is for a queue with its own limit."""
        return self._conversation.watchdog.paused()

    def _require_valid_request(self) -> None:
        """Internal: raise if the endpoint refused the last request. Agents that catch that go on to a reward of 0."""
        if reason := self._conversation.invalid_request:
            raise RuntimeError(f"The endpoint could not answer the agent's last request. {reason}")

    @cached_property
    def _toolbox(self) -> "Toolbox":
        from rlx.rollout.tools import Toolbox  # it imports pydantic, which child processes do without

        return Toolbox(self._row)


def _checked_limit(max_new_tokens: int | None) -> int | None:
    if max_new_tokens is None:
        return None
    if not hasattr(max_new_tokens, "__index__") or max_new_tokens < 1:
        raise ValueError(f"chat.complete got max_new_tokens={max_new_tokens!r:.80}. Give an integer of at least 1.")
    return operator.index(max_new_tokens)


def _checked_stop(stop: str | Sequence[str]) -> Sequence[str]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"chat.complete got stop={stop!r:.80}. Give a string that is not empty, or a list of them.")
    return strings
