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
        plain, tools, codec = list(map(plain_message, messages)), list(map(plain_tool, tools)), self.codec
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
            if not text.startswith(history):  # some templates dress up an answer only while it is the last message
                history = codec.until_end_mark(text, after=len(before))
            parts = split_reasoning(turn.reply.content)
            if history and all(part.strip() in history[len(before) :] for part in parts):
                sampled = turn.completion.token_ids
                new = codec.encode_after(sampled, text[len(history) :])
                return Prompt(plain, text, np.concatenate([turn.prompt.token_ids, sampled, new]), turn)
        return Prompt(plain, text, codec.encode(text))

    def add(self, turn: Turn, *, replacing: bool) -> None:
        """With `replacing`, only the latest try at a prompt is kept, unless an earlier one has been built on."""
        self.turns = sorted([*self.turns, turn], key=lambda turn: turn.number)
        if replacing:
            tries = [other for other in self.turns if other.prompt.text == turn.prompt.text]
            built_on = [other.prompt.continues for other in self.turns]
            self.turns = [other for other in self.turns if other not in tries[:-1] or other in built_on]

    def branches(self) -> list[list[Turn]]:
        """Chains of turns that continue each other. Each turn is in exactly one."""
        chains: list[list[Turn]] = []
        for turn in self.turns:
            if chain := next((chain for chain in chains if chain[-1] is turn.prompt.continues), None):
                chain.append(turn)
            else:
                chains.append([turn])
        return chains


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
