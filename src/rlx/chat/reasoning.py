"""Tells a model's reasoning from the rest of its text."""

import re

from rlx.chat.formats import REASONING_MARKS, THINK, ReasoningMarks
from rlx.records import Message

_ANY_FAMILY = [
    marks.channel_patterns or (re.escape(marks.opening), re.escape(marks.closing)) for marks in REASONING_MARKS.values()
]
_OPENING = re.compile("|".join(opening for opening, _ in _ANY_FAMILY))
_CLOSING = re.compile("|".join(closing for _, closing in _ANY_FAMILY))
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][\w▁]{2,40}[|\uff5c]>|<turn\|>|<end_of_turn>|<(?:seed:)?eos>|</s>")


def final_answer(text: str) -> str:
    """Return what follows the last block of reasoning, in any family's marks, without special tokens.

    It is empty while a block is still open. A closing mark needs no opening one, since some chat templates write that
    into the prompt.
    """
    answer = _CLOSING.split(text)[-1]
    if _OPENING.search(answer):
        return ""
    return _SPECIAL_TOKEN.sub(" ", answer).strip()


def split_think(text: str, marks: ReasoningMarks) -> tuple[str, str]:
    """Return the `<think>` block that the text begins with, tags and all, and the rest.

    Any model may be taught to write one.

    Where these are the family's own `marks`, the opening tag may be missing, since some templates write it themselves.
    """
    reasoning, closing, rest = text.partition(THINK.closing)
    is_opened = text.lstrip().startswith(THINK.opening)
    is_closed_alone = closing and marks.opening == THINK.opening
    return (reasoning + closing, rest) if is_opened or is_closed_alone else ("", text)


def split_reasoning(text: str, marks: ReasoningMarks) -> tuple[str, str]:
    """Return the reasoning, in `<think>` or in the family's marks, and the rest."""
    block, rest = split_think(text, marks)
    if block or marks.opening == THINK.opening:
        return block.strip().removeprefix(THINK.opening).removesuffix(THINK.closing).strip(), rest
    blocks = [reasoning.strip() for reasoning in marks.block.findall(text)]
    return "\n\n".join(block for block in blocks if block), marks.block.sub("", text)


def without_markup(text: str, marks: ReasoningMarks) -> str:
    """Return the text without the family's markup. Pieces that it stood between, such as two channels, stay apart."""
    return "\n\n".join(piece for piece in re.split(marks.markup, text) if piece)


def after_reasoning(text: str) -> str:
    """Return the text without the spacing that follows reasoning. The indentation of a first line stays."""
    spacing = text[: len(text) - len(text.lstrip())]
    return text[spacing.rindex("\n") + 1 :] if "\n" in spacing else text.lstrip()


def reasoning_and_answer(message: Message, marks: ReasoningMarks) -> tuple[str, str]:
    """Return an assistant's reasoning and answer, whether the reasoning stands apart or inside the content."""
    reasoning, rest = split_reasoning(message["content"], marks)
    if apart := message.get("reasoning_content"):  # some data sets hold it in both places
        answer = after_reasoning(rest) if reasoning == apart.strip() else message["content"]
        return apart, answer
    answer = without_markup(rest, marks)
    if rest != message["content"]:
        answer = after_reasoning(answer)
    return without_markup(reasoning, marks), answer
