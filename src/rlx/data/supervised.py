"""Rows that hold what the model should say: demonstrations, and pairs of a chosen and a rejected answer."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from rlx.config.sections import RowsConfig
from rlx.data.columns import PROMPT_KEYS, WholeRows, as_messages, choose, find, get
from rlx.records import Message, Row

_COMPLETION_KEYS = ("completion", "response", "output", "solution", "answer", "target", "expected_answer")
_PAIR_KEYS = [[side, f"{side}_response", f"response_{side}", f"{side}_completion"] for side in ("chosen", "rejected")]

Parts = tuple[list[Message], list[list[Message]]]  # the prompt, and each way in which it goes on


class Written(WholeRows):
    _columns: dict[str, tuple[str, ...] | None]  # by role

    def __str__(self) -> str:
        return ", ".join(f"{role} in '{'.'.join(path)}'" for role, path in self._columns.items() if path)

    def read(self, row: Row) -> tuple[list[Message], None]:
        prompt, rests = self._parts(row)
        _check_tools(row.get("tools") or [], itertools.chain(prompt, *rests))
        return prompt, None

    def continuations(self, row: Row) -> Sequence[list[Message]]:
        return self._parts(row)[1]

    def _parts(self, row: Row) -> Parts:
        raise NotImplementedError

    def _prompt(self, row: Row) -> list[Message]:
        if not (path := self._columns["prompt"]):
            return []
        prompt = as_messages(get(row, path), path[-1])
        if path == ("instruction",) and isinstance(row.get("input"), str) and row["input"].strip():  # as in Alpaca
            prompt[-1]["content"] += f"\n\n{row['input']}"
        return prompt


class Demonstrations(Written):
    """A whole conversation, or a prompt and its completion."""

    def __init__(self, config: RowsConfig, first: Row) -> None:
        super().__init__(config, first)
        completion = choose(first, "data.answer_key", config.answer_key, _COMPLETION_KEYS)
        usual = PROMPT_KEYS if config.answer_key else ("messages", "conversations", *PROMPT_KEYS)
        if not (prompt := choose(first, "data.prompt_key", config.prompt_key, usual)):
            raise ValueError(
                f"no column holds messages or a prompt. Set data.prompt_key to one of: {', '.join(first)}."
            )
        if not config.answer_key and as_messages(get(first, prompt), prompt[-1])[-1]["role"] == "assistant":
            completion = None  # beside a whole conversation, an `answer` is only its result
        self._columns = {"prompt": prompt, "completion": completion}

    def _parts(self, row: Row) -> Parts:
        messages = self._prompt(row)
        if path := self._columns["completion"]:
            return messages, [_answer(get(row, path), path[-1])]
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        if not answers:
            raise ValueError("no assistant turn to learn from. Add one, or name a completion in data.answer_key.")
        return messages[: answers[0]], [messages[answers[0] : answers[-1] + 1]]


class Pairs(Written):
    def __init__(self, config: RowsConfig, first: Row) -> None:
        super().__init__(config, first)
        chosen, rejected = (find(first, names) for names in _PAIR_KEYS)
        if config.answer_key:
            raise ValueError("data.answer_key does not apply to pairs. Name the columns chosen and rejected.")
        if not (chosen and rejected) and "completions" not in first:
            raise ValueError(f"a pair needs the columns chosen and rejected, and the row has: {', '.join(first)}.")
        prompt = choose(first, "data.prompt_key", config.prompt_key, (*PROMPT_KEYS, "context"))
        self._columns = {"prompt": prompt, "chosen": chosen, "rejected": rejected}

    def _parts(self, row: Row) -> Parts:
        paths = self._columns["chosen"], self._columns["rejected"]
        values = [get(row, path) for path in paths if path] if all(paths) else _ranked(row)
        chosen, rejected = map(_answer, values, ("chosen", "rejected"))
        if chosen[0]["role"] != "assistant":  # whole conversations, whose common start is the prompt
            shared = next((n for n, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), len(chosen))
            if not (shared := min(shared, len(chosen) - 1, len(rejected) - 1)):
                raise ValueError("chosen and rejected begin differently. Give both the same prompt.")
            return chosen[:shared], [chosen[shared:], rejected[shared:]]
        if not (prompt := self._prompt(row)):
            raise ValueError("no prompt. Add that column, or write chosen and rejected as whole conversations.")
        return prompt, [chosen, rejected]


def _check_tools(tools: Any, messages: Iterable[Message]) -> None:
    try:
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        for entry in (*calls, *(json.loads(tools) if isinstance(tools, str) else tools)):
            function = entry.get("function", entry)
            name, arguments = function["name"], function.get("arguments") or {}
            if not isinstance(json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments, dict):
                raise ValueError(f"the arguments of {name} are no object")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"a tool or a call is not in OpenAI's form ({error!r}). Fix or remove the row.") from None


def _ranked(row: Row) -> list[Any]:
    """NeMo-RL's layout, in which the lower rank is preferred."""
    try:
        first, second = sorted(row["completions"], key=lambda entry: entry["rank"])
        return [first["completion"], second["completion"]]
    except (KeyError, TypeError, ValueError):
        raise ValueError("'completions' must hold two entries, each with a rank and a completion.") from None


def _answer(value: Any, column: str) -> list[Message]:
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise ValueError(f"'{column}' is empty. Give it text or a list of messages, or remove the row.")
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) and not str(value).startswith(('[{"role"', '[{"content"')):
        return [{"role": "assistant", "content": str(value)}]
    messages = as_messages(value, column)
    if messages[-1]["role"] != "assistant":
        raise ValueError(f"'{column}' ends with a message of the {messages[-1]['role']}. End it with the assistant's.")
    return messages
