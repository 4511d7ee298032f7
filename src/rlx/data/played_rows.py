"""Supervised rows as tasks for an environment to play: the prompt and a reference answer, without the demonstration."""

from dataclasses import replace
from typing import Any

from rlx.data.answers import read_answer
from rlx.data.columns import Columns
from rlx.data.layouts import ANSWER_KEYS, Example, PromptLayout, RowLayout, Separator
from rlx.data.messages import written_messages
from rlx.data.values import is_empty
from rlx.errors import suggest


class PlayedRows(RowLayout):
    """This layout reads a row as the layout of SFT or DPO does, and then takes the written answer out."""

    def __init__(self, supervised: RowLayout, answer_key: str | None) -> None:
        """`answer_key` is validation.answer_key."""
        assert isinstance(supervised, PromptLayout)
        self._supervised = supervised
        self._answer_key = answer_key

    def read(self, columns: Columns, separator: Separator) -> Example:
        example = self._supervised.read(columns, separator)
        conversation = [*example.messages, *example.continuations[0]]  # of a pair, the chosen side
        # The calls and tool results after the user's last message belong to the demonstration, as its text does.
        last_questions = [index for index, message in enumerate(conversation) if message["role"] == "user"][-1:]
        prompt_length = max([len(example.messages), *(index + 1 for index in last_questions)])

        if name := self._answer_column(columns):
            if name != "target":  # which puzzles such as Countdown do show
                self._supervised.refuse_answer_in_template(columns, name)
            answer, references = read_answer(columns.take(name, "answer"))
        else:
            answer, references = read_answer(conversation[-1]["content"])
        prompt = conversation[:prompt_length]
        return replace(example, messages=prompt, answer=answer, references=references, continuations=())

    def _answer_column(self, columns: Columns) -> str | None:
        if name := self._answer_key:
            if not columns.path(name):
                raise ValueError(f"validation.answer_key={name} is not a column. {suggest(name, columns.names())}")
            return name
        return next((name for name in ANSWER_KEYS if _is_reference(name, columns.peek(name))), None)


def _is_reference(name: str, cell: Any) -> bool:
    """A column with one of the usual names may instead hold the demonstration's turns, or KTO's mark of a good row."""
    if is_empty(cell) or (name == "label" and str(cell).strip().casefold() == "true"):
        return False
    return not any(isinstance(entry, dict) for entry in written_messages(cell) or ())
