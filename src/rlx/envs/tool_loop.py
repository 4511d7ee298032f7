"""The loop in which the model calls tools until it answers."""

from collections.abc import Sequence

from rlx.records import Message, Reply, ToolOrFunction
from rlx.rollout.chat import Chat


async def use_tools(chat: Chat, messages: Sequence[Message], tools: Sequence[ToolOrFunction]) -> Reply:
    """Let the model call tools until it answers without one, or meets a limit. Returns that last reply."""
    conversation = list(messages)
    while (reply := await chat.complete(conversation, tools)).tool_calls:
        conversation += [reply.message, *await chat.run_tools(reply.tool_calls, tools)]
    return reply
