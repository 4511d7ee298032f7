"""How a row becomes a prompt. All algorithms share this, so that they ask the same question."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlx.config.prompt_template import Placeholder, parse_template
from rlx.config.sections import DataConfig, RowsConfig
from rlx.data import holdout
from rlx.data.answers import read_answer
from rlx.data.columns import Columns
from rlx.data.messages import MessageReader, text_of, transcript, written_messages
from rlx.data.template import PromptTemplate
from rlx.data.tools import describes_tools, read_tools
from rlx.data.values import is_empty, structured
from rlx.records import Message, Tool

PROMPT_KEYS = (
    *("prompt", "messages", "question", "problem", "instruction", "input.messages", "input", "query"),
    *("conversations", "problem_statement", "conversation"),
)
ANSWER_KEYS = (
    *("answer", "expected_answer", "final_answer", "ground_truth", "reward_model.ground_truth"),
    *("solution", "target", "label", "output", "reference_answer"),
)
_SYSTEM_KEYS = ("system", "system_prompt")
_TOOL_KEYS = ("tools", "functions", "input.tools")

Separator = Callable[[], str]  # gives what stands between the text parts of a message


class NothingToLearn(Exception):
    """The row is sound but teaches nothing, so it is left out and counted. The message says what such rows are."""


@dataclass
class Example:
    """An example is what a layout has read from one row: a prompt, and any answer or continuations."""

    messages: list[Message]  # the prompt, with the system prompt and the template applied
    prompt_key: bytes  # equal for copies of a prompt
    tools: Sequence[Tool] = ()
    answer: str | None = None
    references: Sequence[str] = ()
    continuations: Sequence[list[Message]] = ()


def is_header(config: RowsConfig, names: list[str]) -> bool:
    pieces = parse_template(config.prompt_template or "", with_columns=True)
    templated = [piece.name for piece in pieces if isinstance(piece, Placeholder)]
    usual = [*PROMPT_KEYS, config.chosen_key or "chosen", *templated]
    wanted = [config.prompt_key, config.prompt_key.partition(".")[0]] if config.prompt_key else usual
    return Columns(dict.fromkeys(names)).find(wanted) is not None


class RowLayout:
    """A row layout says which columns of a file mean what, as judged from its first row.

    Faults are raised as ValueError. This base is for environments whose rows are in a format of their own.
    """

    def __init__(self, config: RowsConfig, data: DataConfig, first: Columns) -> None:
        self._config = config

    def read(self, columns: Columns, separator: Separator) -> Example:
        return Example([], holdout.prompt_key([], columns.row))

    def prompt_column(self, columns: Columns) -> list[Message] | None:
        """Return the prompt as its own column has it, for data.hold_out_by=prompt_column.

        It is None where there is no column.
        """
        return []


class PromptLayout(RowLayout):
    """This is the base class of the layouts whose rows have a prompt."""

    def __init__(self, config: RowsConfig, data: DataConfig, first: Columns, usual: Sequence[str]) -> None:
        """`usual` are the names under which the prompt is looked for."""
        super().__init__(config, data, first)
        self._template = PromptTemplate(config.prompt_template, first, with_columns=data.template_columns)
        self._prompt = first.choose("data.prompt_key", config.prompt_key, usual)
        # A text that ends with "Assistant:" is a prompt that was formatted for a base model, so it stays as it is.
        opening = first.peek(self._prompt)
        self._reads_transcripts = not (isinstance(opening, str) and opening.rstrip().endswith("Assistant:"))

    def _require_prompt(self, first: Columns) -> None:
        if not self._prompt and self._template.has_prompt:
            raise ValueError(f"no column looks like a prompt. Set data.prompt_key to one of: {', '.join(first.row)}.")

    def refuse_answer_in_template(self, first: Columns, answer: str | None) -> None:
        """Raises if the template names the answer's column, as one that says `{answer}` to show a format does."""
        hidden = first.path(answer) if answer else ()
        for name in self._template.columns:
            path = first.path(name)
            if hidden and path[: len(hidden)] == hidden[: len(path)]:
                raise ValueError(
                    f"data.prompt_template has {{{name}}}, which would put the answer into the prompt. To send it as "
                    f"text, write {{{{{name}}}}}. If that column is not the answer, name another in data.answer_key."
                )

    def _messages(self, columns: Columns, name: str, written: list[Any], separator: Separator) -> list[Message]:
        return MessageReader(columns.left_out, separator).read(written, columns.name_in_row(name))

    def _conversation(self, columns: Columns, separator: Separator) -> list[Message]:
        """Return what the prompt's column holds, with Alpaca's input."""
        cell = columns.peek(self._prompt)
        written = written_messages(cell) if not is_empty(cell) else None
        if not self._template.has_prompt:
            if written:
                raise ValueError(f"'{self._prompt}' holds messages, which data.prompt_template drops. Add {{prompt}}.")
            return [{"role": "user", "content": ""}]
        if not self._prompt:
            return []
        columns.take(self._prompt, "prompt")
        if self._reads_transcripts and isinstance(cell, str) and cell.startswith("\n\nHuman:"):
            written = transcript(cell)
        if written:
            messages = self._messages(columns, self._prompt, written, separator)
        else:
            messages = [{"role": "user", "content": "" if is_empty(cell) else text_of(cell) or ""}]
        if isinstance(cell, str | list) and columns.path(self._prompt) == columns.path("instruction"):
            self._add_input(columns, messages[-1])
        if not any(message["content"].strip() or "tool_calls" in message for message in messages):
            name = columns.name_in_row(self._prompt)
            raise ValueError(f"'{name}' holds no prompt. Give it text or a list of messages, or remove the row.")
        return messages

    def _add_input(self, columns: Columns, instruction: Message) -> None:
        if self._is_unclaimed(columns, "input"):
            cell = columns.take("input", "input")
            text = text_of(cell) or json.dumps(cell, ensure_ascii=False)
            instruction["content"] = f"{instruction['content']}\n\n{text}" if instruction["content"] else text

    def _is_unclaimed(self, columns: Columns, name: str) -> bool:
        """Return whether this column holds something, and no key of the config and no template uses it."""
        if not (path := columns.path(name)) or is_empty(columns.peek(name)):
            return False
        claimed = [self._prompt, self._config.answer_key, *self._template.columns]
        return all(columns.path(other)[: len(path)] != path for other in claimed if other)

    def _history(self, columns: Columns, separator: Separator) -> list[Message]:
        """Earlier turns, as messages or as Alpaca's pairs of a question and its answer."""
        if not self._is_unclaimed(columns, "history"):
            return []
        turns = structured(columns.peek("history"))
        if not isinstance(turns, list) or not any(isinstance(turn, list | dict) for turn in turns):
            return []  # something else by that name, such as the moves of a game
        columns.take("history", "earlier turns")
        written: list[Any] = []
        for turn in turns:
            if not isinstance(turn, list):
                written.append(turn)
            elif len(turn) == 2:
                written += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
            else:
                raise ValueError(f"an entry of 'history' has {len(turn)} parts. Write each as [question, answer].")
        return self._messages(columns, "history", written, separator)

    def _example(self, columns: Columns, history: list[Message], prompt: list[Message]) -> Example:
        """Return the example that asks this prompt, with the row's system prompt and tools."""
        opening = 1 if prompt[0]["role"] in ("system", "developer") else 0
        messages = [*prompt[:opening], *history, *prompt[opening:]]
        for name in _SYSTEM_KEYS:
            system = columns.peek(name)
            if not self._is_unclaimed(columns, name) or not isinstance(system, str):
                continue
            if not _has_system(messages):
                messages.insert(0, {"role": "system", "content": system})
            if messages[0]["content"] == system:
                columns.take(name, "system prompt")
        values = self._template.values(columns)
        key = holdout.prompt_key(messages, columns.row) + (json.dumps(values).encode() if values else b"")
        if questions := [message for message in prompt if message["role"] == "user"]:
            questions[-1]["content"] = self._template.fill(questions[-1]["content"], values)
        elif values:
            raise ValueError("the prompt has no message of the user for data.prompt_template to fill. Add one.")
        if self._config.system_prompt and not _has_system(messages):
            messages.insert(0, {"role": "system", "content": self._config.system_prompt})
        return Example(messages, key, self._tools(columns))

    def _tools(self, columns: Columns) -> list[Tool]:
        tools = []
        for name in _TOOL_KEYS:
            if not self._is_unclaimed(columns, name):
                continue
            # Anything else by that name, such as a list of names for a reward to read, stays in the row.
            cell = columns.peek(name)
            if describes_tools(cell) or is_empty(structured(cell)):
                tools += read_tools(columns.take(name, "tools"))
        return tools

    def _refuse_bad_kto_answer(self, columns: Columns, names: Sequence[str]) -> None:
        for name in names:
            if str(columns.peek(name)).strip().casefold() == "false" or (name == "kto_tag" and columns.peek(name) == 0):
                raise ValueError(
                    f"'{columns.name_in_row(name)}' is false, which in KTO's layout marks a bad answer, and rlx has no "
                    "KTO. Keep only the good rows. If the column means something else, rename it."
                )


class PromptAndAnswer(PromptLayout):
    """This is the layout of RL data: a prompt for the model to answer, and perhaps a reference answer."""

    def __init__(self, config: RowsConfig, data: DataConfig, first: Columns) -> None:
        super().__init__(config, data, first, PROMPT_KEYS)
        self._require_prompt(first)
        self._answer = first.choose("data.answer_key", config.answer_key, ANSWER_KEYS)
        if self._answer != "target":  # which puzzles such as Countdown do show
            self.refuse_answer_in_template(first, self._answer)

    def read(self, columns: Columns, separator: Separator) -> Example:
        prompt = self._conversation(columns, separator)
        ending: list[Message] = []
        while prompt[-1]["role"] == "assistant" and len(prompt) > 1:  # a worked conversation: its end is the answer
            ending.append(prompt.pop())
        name = self._answer or columns.find(ANSWER_KEYS)
        has_kto_label = name == "label" and not self._config.answer_key and (ending or columns.path("completion"))
        self._refuse_bad_kto_answer(columns, ["kto_tag", "label"] if has_kto_label else ["kto_tag"])
        if has_kto_label and str(columns.peek(name)).strip().casefold() == "true":  # KTO's mark of a good answer
            name = columns.find(["completion"])
        example = self._example(columns, self._history(columns, separator), prompt)
        cell = columns.take(name, "answer") if name else None
        if has_kto_label and name == "completion" and (written := written_messages(cell)):
            cell = self._messages(columns, name, written, separator)[-1]["content"]
        example.answer, example.references = read_answer(cell)
        if ending:
            self._read_ending(columns, ending, example)
        return example

    def _read_ending(self, columns: Columns, ending: list[Message], example: Example) -> None:
        """Takes the answer from the assistant's closing turns, which come last first, unless a column has given it."""
        last_turn = f"the assistant's last turn in {columns.name_in_row(str(self._prompt))}"
        if example.answer is None:
            example.answer, example.references = read_answer(ending[0]["content"])
            if example.answer is not None:
                columns.roles[(*columns.path(str(self._prompt)), -1)] = "answer"
                if len(ending) > 1 or ending[0].keys() & {"tool_calls", "reasoning_content", "reasoning"}:
                    columns.left_out.append(f"all but the text of {last_turn}")
                return
        columns.left_out.append(last_turn)

    def prompt_column(self, columns: Columns) -> list[Message] | None:
        messages = holdout.as_written(columns.peek(self._prompt))
        return messages[:-1] if messages and len(messages) > 1 and messages[-1]["role"] == "assistant" else messages


def _has_system(messages: list[Message]) -> bool:
    return messages[0]["role"] in ("system", "developer")
