"""Finds the prompt and the answer in a row."""

import json
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from rlx.config.sections import RowsConfig
from rlx.errors import suggest
from rlx.records import Message, Row

PROMPT_KEYS = (
    "prompt",
    "messages",
    "question",
    "problem",
    "instruction",
    "input",
    "query",
    "conversations",
    "problem_statement",
)
ANSWER_KEYS = (
    *("answer", "expected_answer", "final_answer", "ground_truth", "reward_model.ground_truth"),
    *("solution", "target", "label", "output"),
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def is_header(config: RowsConfig, names: list[str]) -> bool:
    return find(dict.fromkeys(names), [config.prompt_key] if config.prompt_key else PROMPT_KEYS) is not None


class WholeRows:
    """How the rows of one file are read. This base is for environments whose rows are in a format of their own."""

    def __init__(self, config: RowsConfig, first: Row) -> None:
        self._config = config

    def __str__(self) -> str:
        return "rows as they are"

    def read(self, row: Row) -> tuple[list[Message], str | None]:
        """The prompt and the answer."""
        return [], None

    def continuations(self, row: Row) -> Sequence[list[Message]]:
        return ()

    def dress(self, messages: list[Message]) -> list[Message]:
        """Apply the prompt template and the system prompt."""
        users = [message for message in messages if message["role"] == "user"]
        if self._config.prompt_template and users:  # not str.format: prompts about LaTeX are full of braces
            users[-1]["content"] = self._config.prompt_template.replace("{prompt}", users[-1]["content"])
        if self._config.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self._config.system_prompt}, *messages]
        return messages


class Columns(WholeRows):
    """Where one file keeps its prompts and answers, judged by its first row. Faults are raised as ValueError."""

    def __init__(self, config: RowsConfig, first: Row) -> None:
        super().__init__(config, first)
        prompt = choose(first, "data.prompt_key", config.prompt_key, PROMPT_KEYS)
        if prompt is None:
            raise ValueError(f"no column looks like a prompt. Set data.prompt_key to one of: {', '.join(first)}.")
        self._prompt = prompt
        self._answer = choose(first, "data.answer_key", config.answer_key, ANSWER_KEYS)

    def __str__(self) -> str:
        found = {"prompt": self._prompt, "answer": self._answer}
        return ", ".join(f"{role} in '{'.'.join(path)}'" for role, path in found.items() if path)

    def read(self, row: Row) -> tuple[list[Message], str | None]:
        messages = as_messages(get(row, self._prompt), self._prompt[-1])
        answer = get(row, self._answer) if self._answer else None
        if messages[-1]["role"] == "assistant" and len(messages) > 1:  # a worked conversation: its end is the answer
            reference = messages.pop()["content"]
            answer = reference if answer is None else answer
        return messages, _answer_text(answer)


def choose(row: Row, key: str, chosen: str | None, usual: Sequence[str]) -> tuple[str, ...] | None:
    path = find(row, [chosen] if chosen else usual)
    if chosen and path is None:
        raise ValueError(f"{key}={chosen} is not a column. {suggest(chosen, (name for name, _ in _paths(row)))}")
    return path


def find(row: Row, names: Sequence[str]) -> tuple[str, ...] | None:
    """The keys that lead to the first of these dotted names, in any case and with any separator between words."""

    def fold(name: str) -> str:
        return "".join(character for character in name.casefold() if character not in " _-")

    exact = dict(_paths(row))
    folded = {fold(name): path for name, path in exact.items()}
    return next(filter(None, (exact.get(name) or folded.get(fold(name)) for name in names)), None)


def _paths(row: Row, above: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    for name, value in row.items():
        yield ".".join((*above, name)), (*above, name)
        if isinstance(value, dict):
            yield from _paths(value, (*above, name))


def get(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def as_messages(prompt: Any, column: str) -> list[Message]:
    if isinstance(prompt, str) and prompt.startswith(('[{"role"', '[{"content"')):  # messages in a CSV cell
        prompt = json.loads(prompt)
    if isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and prompt:
        return [_message(message, column) for message in prompt]
    if isinstance(prompt, int | float) and math.isfinite(prompt):
        return [{"role": "user", "content": str(prompt)}]
    raise ValueError(f"'{column}' holds no prompt. Give it text or a list of messages, or remove the row.")


def _message(message: Any, column: str) -> Message:
    if isinstance(message, dict) and "from" in message and "value" in message:
        message = {"role": _SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message["value"]}
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'a message in \'{column}\' has no role. Write each as {{"role": ..., "content": ...}}.')
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text")) for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ValueError(f"a message in '{column}' has no text as its content. rlx trains on text only.")
    return {name: value for name, value in message.items() if value is not None} | {"content": content or ""}


def _answer_text(answer: Any) -> str | None:
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, str):
        _, mark, last = answer.rstrip().rpartition("####")  # GSM8K's last line, and not a heading in Markdown
        return (last if mark and "\n" not in last.strip() else answer).strip() or None
    if isinstance(answer, float):
        return format(Decimal(repr(answer)).normalize(), "f") if math.isfinite(answer) else None
    return None if answer is None else json.dumps(answer, default=str).strip('"')
