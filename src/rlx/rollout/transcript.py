"""The tokens of an episode. Sampled ids are kept, and only what is new in a conversation is encoded.

A prompt continues an earlier turn if the client echoed that turn's answer and the template still shows the history as
it was sampled. Otherwise the episode branches, so every token is trained in the context that it was sampled in.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlx.models.codec import Codec
from rlx.records import Completion, Ints, Message, Reply, TokenSequence, Tool
from rlx.rollout.messages import plain_message, plain_tool, says_the_same, spell_out_tools
from rlx.rollout.tool_calls import split_reasoning


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    text: str  # as the template renders it; the ids may spell earlier answers otherwise
    token_ids: Ints
    continues: "Turn | None" = None
    prefill: str = ""  # the start of the answer, which the client wrote; the text ends with it

    @property
    def answer_so_far(self) -> str:
        """The prefill, after the opening of the reasoning if the template wrote one: it expects that back whole."""
        opened = self.text.removesuffix(self.prefill).rstrip().endswith("<think>")
        return f"<think>\n{self.prefill}" if opened else self.prefill


@dataclass(frozen=True, eq=False)
class Turn:
    number: int  # in the order of the requests
    prompt: Prompt
    completion: Completion
    reply: Reply


@dataclass
class Transcript:
    codec: Codec
    turns: list[Turn] = field(default_factory=list)

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), variables: Mapping[str, Any] | None = None
    ) -> Prompt:
        plain, tools, codec = plain_messages(self.codec, messages), list(map(plain_tool, tools)), self.codec
        if not plain:
            raise ValueError("There are no messages to answer.")

        def render(count: int, *, for_answer: bool) -> str:
            return rendered(codec, plain[:count], tools, variables, for_answer=for_answer)

        text = render(len(plain), for_answer=True)
        for turn in reversed(self.turns):
            index, before = len(turn.prompt.messages), turn.prompt.text
            if (
                index >= len(plain)
                or not text.startswith(before)
                or not says_the_same(plain[index], turn.reply.message)
            ):
                continue
            history = codec.without_closing(render(index + 1, for_answer=False), after=len(before))
            start = len(before) - len(turn.prompt.prefill)
            if not text.startswith(history):  # some templates dress up an answer only while it is the last message
                history = codec.until_end_mark(text, after=len(before))
            parts = split_reasoning(turn.reply.content)
            if history and all(part.strip() in history[start:] for part in parts):
                sampled = turn.completion.token_ids
                new = codec.encode_after(sampled, text[len(history) :])
                return Prompt(plain, text, np.concatenate([turn.prompt.token_ids, sampled, new]), turn)
        return Prompt(plain, text, codec.encode(text))

    def prefilled(self, prompt: Prompt, message: Message) -> Prompt:
        """The prompt for an answer that goes on from where this assistant's message ends."""
        if message.get("role") != "assistant" or message.get("tool_calls"):
            raise ValueError("Only a last message of the assistant, without tool calls, can be continued.")
        prefill = plain_message(message, self.codec.part_separator)["content"]
        if not message.get("content"):  # only reasoning so far, which is therefore not over
            prefill = prefill.removesuffix("\n</think>\n\n")
        if prompt.text.rstrip().endswith("<think>") and prefill:  # the template has opened the reasoning
            has_reasoning = prefill.startswith("<think>")
            prefill = prefill.removeprefix("<think>").lstrip("\n") if has_reasoning else f"\n</think>\n\n{prefill}"
        text = prompt.text + prefill
        for turn in reversed(self.turns):  # an answer that was cut off goes on from its sampled ids
            sampled, before = turn.completion.token_ids, turn.prompt.text + turn.reply.text
            is_open = len(sampled) and sampled[-1] not in self.codec.eos_token_ids
            if is_open and len(before) > len(prompt.text) and text.startswith(before):
                new = self.codec.encode_after(sampled, text[len(before) :])
                token_ids = np.concatenate([turn.prompt.token_ids, sampled, new])
                return Prompt(prompt.messages, text, token_ids, turn, prefill)
        if prompt.continues:
            token_ids = np.concatenate([prompt.token_ids, self.codec.encode_after(prompt.token_ids[:0], prefill)])
        else:
            token_ids = self.codec.encode(text)
        return Prompt(prompt.messages, text, token_ids, prompt.continues, prefill)

    def add(self, turn: Turn) -> None:
        self.turns = sorted([*self.turns, turn], key=lambda turn: turn.number)

    def discard(self, turn: Turn) -> None:
        """The answer never reached the agent, so it had no part in the episode's reward."""
        self.turns.remove(turn)

    def first_answer(self) -> int:
        """Where the model's own answers begin among the messages of the last turn. Before that may stand examples."""
        messages = self.turns[-1].prompt.messages
        for turn in self.turns:
            index = len(turn.prompt.messages)
            if index < len(messages) and messages[index]["role"] == "assistant":
                return index
        return len(messages)

    def branches(self) -> list[list[Turn]]:
        """Chains of turns that continue each other. Each turn is in exactly one."""
        chains: list[list[Turn]] = []
        for turn in self.turns:
            if chain := next((chain for chain in chains if chain[-1] is turn.prompt.continues), None):
                chain.append(turn)
            else:
                chains.append([turn])
        return chains


def plain_messages(codec: Codec, messages: Sequence[Message]) -> list[Message]:
    return [plain_message(message, codec.part_separator) for message in messages]


def rendered(
    codec: Codec,
    messages: list[Message],
    tools: Sequence[Tool],
    variables: Mapping[str, Any] | None = None,
    *,
    for_answer: bool,
) -> str:
    """Of plain messages and tools, whether or not the template knows tools."""
    if codec.knows_tools:
        return codec.render(messages, tools, variables, for_answer=for_answer)
    return codec.render(spell_out_tools(messages, tools, codec.knows_system), (), variables, for_answer=for_answer)


def sequence_of(chain: Sequence[Turn]) -> TokenSequence:
    token_ids = np.concatenate([chain[-1].prompt.token_ids, chain[-1].completion.token_ids])
    loss_mask = np.zeros(len(token_ids), bool)
    for turn in chain:
        loss_mask[len(turn.prompt.token_ids) :][: len(turn.completion.token_ids)] = True
    return TokenSequence(token_ids, loss_mask)
