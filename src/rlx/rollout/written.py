"""The tokens of a conversation that someone else wrote, laid out as if the model had sampled its answers."""

from collections.abc import Sequence

import numpy as np

from rlx.models.codec import Codec
from rlx.records import Completion, Message, Reply, TokenSequence, Tool, ToolCall
from rlx.rollout.messages import plain_tool, spell_out_tools
from rlx.rollout.transcript import Prompt, Transcript, Turn, plain_messages, rendered, sequence_of


def written_sequences(codec: Codec, messages: list[Message], first: int, tools: Sequence[Tool]) -> list[TokenSequence]:
    """The assistant's turns from message `first` on carry loss, each in the context that a rollout would give it.

    A turn with the weight 0 is only context.
    """
    weights = [message.get("weight", 1) for message in messages]
    transcript, messages, tools = Transcript(codec), plain_messages(codec, messages), list(map(plain_tool, tools))
    for index, message in enumerate(messages):
        if index < first or message["role"] != "assistant" or not weights[index]:
            continue
        prompt = transcript.prompt(messages[:index], tools)
        token_ids = codec.encode_answer(text := _answer_text(codec, prompt, message, tools))
        completion = Completion(token_ids, np.zeros(len(token_ids), np.float32), np.zeros_like(token_ids), "stop")
        calls = tuple(ToolCall(call["id"], **call["function"]) for call in message.get("tool_calls", ()))
        transcript.add(Turn(index, prompt, completion, Reply(text, "stop", message["content"], calls)))
    return list(map(sequence_of, transcript.branches()))


def judged_sequence(codec: Codec, messages: list[Message], tools: Sequence[Tool] = ()) -> TokenSequence:
    """For a reward model. transformers reads it at the last token that is no padding, so a mark follows that one."""
    text = rendered(codec, plain_messages(codec, messages), list(map(plain_tool, tools)), for_answer=False)
    token_ids = codec.encode(text)
    length = int(np.flatnonzero(token_ids != codec.pad_token_id).max(initial=0)) + 1
    return TokenSequence(np.append(token_ids[:length], np.int32(0)), np.arange(length + 1) == length)


def _answer_text(codec: Codec, prompt: Prompt, message: Message, tools: Sequence[Tool]) -> str:
    whole = rendered(codec, [*prompt.messages, message], tools, for_answer=False)
    if codec.tokenizer.chat_template and whole.startswith(prompt.text):
        return codec.without_closing(whole, after=len(prompt.text))[len(prompt.text) :]
    # The template opens an answer otherwise than it shows one, as those do that begin the model's reasoning for it.
    text = spell_out_tools([message], (), has_system=True)[0]["content"]
    return text.removeprefix("<think>").lstrip("\n") if prompt.text.rstrip().endswith("<think>") else text
