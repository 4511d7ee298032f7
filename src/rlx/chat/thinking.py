"""What a budget for thinking must know of a model's way of writing: whether reasoning is open, and what closes it."""

import functools
import re

from rlx.chat import probes
from rlx.chat.format import ChatFormat
from rlx.chat.formats import ReasoningMarks
from rlx.chat.turns import TemplateInput, TurnWriter
from rlx.errors import UserError
from rlx.records import Ints


def check_thinking_budget(chat_format: ChatFormat, budget: int, max_new_tokens: int) -> None:
    """Raise UserError if the model has no marks of reasoning, or if the budget leaves no room for an answer."""
    marks, tokenizer = chat_format.reasoning_marks, chat_format.tokenizer
    source = chat_format.turn_writer.template.source
    is_in_template = marks.opening in source or marks.closing in source
    is_in_template |= chat_format.turn_writer.capabilities.reasoning_field is not None
    if not is_in_template and marks.closing not in tokenizer.pretrained.get_vocab():
        raise UserError(
            "generation.thinking_budget closes the model's reasoning, but neither its chat template nor its tokenizer "
            f"has marks for reasoning, such as {marks.closing}. Remove the key, or set model.chat_template to a "
            "template that has them."
        )
    chat_format.require_reasoning()
    closing = tokenizer.encode_after(".", _closing_text(chat_format.turn_writer, may_call_tools=False))
    if budget + len(closing) >= max_new_tokens:
        raise UserError(
            f"generation.thinking_budget={budget} and the {len(closing)} tokens that close the reasoning leave no room "
            f"for an answer within generation.max_new_tokens={max_new_tokens}. Lower the first or raise the second."
        )


def is_reasoning(text: str, marks: ReasoningMarks) -> bool:
    """Return whether the start of a turn ends inside a block of reasoning."""
    blocks = list(marks.block.finditer(text))
    return bool(blocks) and blocks[-1].end(1) == len(text)


def may_become_reasoning(text: str, marks: ReasoningMarks) -> bool:
    """Return whether the start of a turn holds no more than a part of the opening mark."""
    return marks.opening.startswith(text.lstrip()) and text.lstrip() != marks.opening


def closing_tokens(chat_format: ChatFormat, sampled: Ints, may_call_tools: bool) -> Ints:
    """Return the tokens that close the reasoning after these."""
    tokenizer = chat_format.tokenizer
    return tokenizer.encode_after(
        tokenizer.decode(sampled[-1:]), _closing_text(chat_format.turn_writer, may_call_tools)
    )


@functools.lru_cache(maxsize=2)
def _closing_text(writer: TurnWriter, may_call_tools: bool) -> str:
    """Return what the template writes between reasoning and an answer.

    Some families write a header there that rules out a call, such as gpt-oss's final channel. That is left to a model
    that has tools.
    """
    marks, context = writer.marks, TemplateInput([probes.USER])
    turn = writer.write(context, writer.prompt(context), probes.assistant(probes.ANSWER, reasoning=probes.REASONING))
    between = turn.text.partition(probes.REASONING)[2].partition(probes.ANSWER)[0]
    mark = re.match(rf"\s*{re.escape(marks.closing)}\s*", between)
    if not mark:
        return marks.suffix
    return (mark[0] if may_call_tools else between).rstrip(" ")  # a space belongs to the token that follows it
