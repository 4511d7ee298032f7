"""How an environment talks to the model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from rlx.records import Address, GroupMember, Message, Reply, Tool

if TYPE_CHECKING:  # every child process imports this module, through the package
    from rlx.rollout.conversation import Conversation
    from rlx.rollout.endpoint import Endpoint


class Chat:
    """A chat is one episode's access to the model. Whatever the model says through it is trained on, as sampled."""

    def __init__(self, conversation: "Conversation", endpoint: "Endpoint", member: GroupMember) -> None:
        self._conversation = conversation
        self._endpoint = endpoint
        self._member = member

    async def complete(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Reply:
        """Return the model's answer. Once the episode is out of turns or of context, that is empty and cut off.

        A last message of the assistant is a prefill: the model goes on from its end, and the reply begins with it.
        """
        transcript = self._conversation.transcript
        if messages and messages[-1]["role"] == "assistant":
            prompt = transcript.prefilled(transcript.prompt(messages[:-1], tools), messages[-1])
        else:
            prompt = transcript.prompt(messages, tools)
        turn = await self._conversation.answer(prompt)
        self._conversation.check()
        return turn.reply if turn else Reply("", "length", "")

    async def address(self) -> Address:
        """Return where a client of OpenAI's or Anthropic's API reaches this episode, until the episode ends."""
        return await self._endpoint.admit(self._conversation)

    def waiting(self) -> AbstractContextManager[None]:
        """Time inside this block does not count towards `rollout.timeout`. It is for a queue with its own limit."""
        return self._conversation.watchdog.paused()
