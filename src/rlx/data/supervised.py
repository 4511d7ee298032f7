"""Rows that hold what the model should say: demonstrations, and pairs of a chosen and a rejected answer."""

from typing import Any

from rlx.config.sections import DataConfig, RowsConfig
from rlx.data import holdout
from rlx.data.columns import Columns
from rlx.data.layouts import PROMPT_KEYS, Example, NothingToLearn, PromptLayout, Separator
from rlx.data.messages import is_trained, text_of, transcript, written_messages
from rlx.data.values import is_empty, structured
from rlx.records import Message

_CONVERSATION_KEYS = ("messages", "conversations")
_COMPLETION_KEYS = ("completion", "response", "output", "solution", "answer", "target", "expected_answer")
_SIDE_KEYS = ("{}", "{}_response", "response_{}", "{}_completion", "{}_messages")
_CHOSEN_KEYS = (*(key.format("chosen") for key in _SIDE_KEYS), "preferred_output")
_REJECTED_KEYS = (*(key.format("rejected") for key in _SIDE_KEYS), "non_preferred_output")
_KTO_KEYS = ("kto_tag", "label")
_RATED_KEYS = ("response1", "response2", "overall_preference")  # HelpSteer3's


class SupervisedLayout(PromptLayout):
    """This is the base class of the layouts whose rows hold answers to train on."""

    def _answer(self, columns: Columns, name: str, cell: Any, separator: Separator) -> list[Message]:
        """Return the messages in a cell that continues the prompt."""
        if is_empty(cell):
            raise ValueError(f"'{columns.name_in_row(name)}' is empty. Give it text or messages, or remove the row.")
        if (written := written_messages(cell)) is None:
            written = [{"role": "assistant", "content": text_of(cell)}]
        messages = self._messages(columns, name, written, separator)
        if (role := messages[-1]["role"]) != "assistant":
            raise ValueError(
                f"'{columns.name_in_row(name)}' ends with a message of the {role}. End it with the assistant's."
            )
        return messages

    def _instruction(self, columns: Columns) -> list[Message] | None:
        """Return the prompt's column for data.hold_out_by=prompt_column, to which Alpaca's input belongs here."""
        messages = holdout.as_written(columns.peek(self._prompt))
        text = columns.row.get("input")
        if (
            messages
            and columns.name_in_row(str(self._prompt)) == "instruction"
            and isinstance(text, str)
            and text.strip()
        ):
            messages[-1]["content"] += f"\n\n{text}"
        return messages


class Demonstrations(SupervisedLayout):
    """This is the layout of SFT data: a complete conversation, or a prompt and its completion."""

    def __init__(self, config: RowsConfig, data: DataConfig, first: Columns) -> None:
        usual = PROMPT_KEYS if config.answer_key else (*_CONVERSATION_KEYS, *PROMPT_KEYS)
        super().__init__(config, data, first, usual)
        self._require_prompt(first)
        self._completion = first.choose("data.answer_key", config.answer_key, _COMPLETION_KEYS)
        if not config.answer_key and self._conversation(first, lambda: "")[-1]["role"] == "assistant":
            self._completion = None  # beside a whole conversation, an `answer` is only its result
        self.refuse_answer_in_template(first, self._completion)

    def read(self, columns: Columns, separator: Separator) -> Example:
        self._refuse_bad_kto_answer(columns, [name for name in _KTO_KEYS if self._is_unclaimed(columns, name)])
        prompt = self._conversation(columns, separator)
        history = self._history(columns, separator)
        may_go_on = self._config.answer_key or self._prompt not in _CONVERSATION_KEYS
        has_completion = may_go_on and not is_empty(columns.peek(self._completion))
        ends_with_answer = prompt[-1]["role"] == "assistant" and not has_completion
        if self._completion and not ends_with_answer:
            rest = self._answer(columns, self._completion, columns.take(self._completion, "completion"), separator)
        else:
            start = next((n for n, message in enumerate(prompt) if n and message["role"] == "assistant"), len(prompt))
            prompt, rest = prompt[:start], prompt[start:]
        if not any(map(is_trained, rest)):
            remedy = "Give one the weight 1" if rest else "Add one, or name a completion in data.answer_key"
            raise ValueError(f"no assistant turn to learn from. {remedy}.")
        while not is_trained(rest[-1]):
            rest.pop()
            columns.left_out.append("the turns after the last trained answer")
        example = self._example(columns, history, prompt)
        if answers := [message for message in history if is_trained(message)]:  # LlamaFactory trains on them too
            start = next(n for n, message in enumerate(example.messages) if message is answers[0])
            example.messages, rest = example.messages[:start], [*example.messages[start:], *rest]
        example.continuations = [rest]
        return example

    def prompt_column(self, columns: Columns) -> list[Message] | None:
        messages = self._instruction(columns)
        if self._completion or not messages:
            return messages
        return messages[: next((n for n, turn in enumerate(messages) if n and turn["role"] == "assistant"), None)]


class Pairs(SupervisedLayout):
    """This is the layout of preference data: two answers to a prompt, or two conversations that begin alike."""

    def __init__(self, config: RowsConfig, data: DataConfig, first: Columns) -> None:
        if config.answer_key:
            raise ValueError("data.answer_key does not apply to pairs. Set data.chosen_key and data.rejected_key.")
        super().__init__(config, data, first, (*PROMPT_KEYS, "context"))
        chosen = first.choose("data.chosen_key", config.chosen_key, _CHOSEN_KEYS)
        rejected = first.choose("data.rejected_key", config.rejected_key, _REJECTED_KEYS)
        self._sides = [chosen, rejected] if chosen and rejected else []
        if not self._sides and "completions" not in first.row and not all(map(first.path, _RATED_KEYS)):
            kto = " Single answers with a label are for KTO, which rlx lacks." if first.find(_KTO_KEYS) else ""
            raise ValueError(
                f"a pair needs the columns chosen and rejected, and the row has: {', '.join(first.row)}. "
                f"Name them in data.chosen_key and data.rejected_key.{kto}"
            )
        for name in self._sides:
            self.refuse_answer_in_template(first, name)

    def read(self, columns: Columns, separator: Separator) -> Example:
        names = self._answer_columns(columns)
        cells = [columns.take(name, role) for name, role in zip(names, ("chosen", "rejected"), strict=True)]
        transcripts = [transcript(cell) for cell in cells]
        if all(transcripts):
            cells = transcripts
        chosen, rejected = (self._answer(columns, name, cells[n], separator) for n, name in enumerate(names))
        shared = _common_start(chosen, rejected)
        if chosen[0]["role"] == rejected[0]["role"] == "assistant" and not self._shared_turns_hold_prompt(
            columns, chosen[:shared]
        ):
            if not (prompt := self._conversation(columns, separator)):
                raise ValueError("no prompt. Add that column, or write chosen and rejected as whole conversations.")
        else:
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
            if not any(message["role"] == "user" for message in prompt):
                raise ValueError("chosen and rejected begin differently. Give both the same prompt.")
            self._check_repeated_prompt(columns, prompt, separator)
        if not any(map(is_trained, chosen)) or not any(map(is_trained, rejected)):
            raise ValueError("an answer of the pair has the weight 0. Give it the weight 1, or remove the row.")
        example = self._example(columns, self._history(columns, separator), prompt)
        example.continuations = [chosen, rejected]
        return example

    def _shared_turns_hold_prompt(self, columns: Columns, shared: list[Message]) -> bool:
        """Return whether the turns that both sides share hold the prompt, though a greeting of the assistant opens
        them.
        """
        questions = [message["content"] for message in shared if message["role"] == "user"]
        cell = columns.peek(self._prompt)
        return bool(questions) and (is_empty(cell) or cell in questions)

    def _answer_columns(self, columns: Columns) -> list[str]:
        """Return where this row has its chosen and its rejected answer."""
        if self._sides:
            return self._sides
        if "completions" in columns.row:
            return _by_rank(columns)
        first, second, key = _RATED_KEYS
        try:
            preference = int(columns.take(key, "preference"))
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"'{key}' is no number. Make it negative for {first}, positive for {second}.") from None
        if not preference:
            raise NothingToLearn("ties")
        return [first, second] if preference < 0 else [second, first]

    def _check_repeated_prompt(self, columns: Columns, shared: list[Message], separator: Separator) -> None:
        """Raises if a prompt's column, beside complete conversations, does more than repeat what they say."""
        if not self._template.has_prompt:
            raise ValueError("data.prompt_template would drop the question of these conversations. Add {prompt}.")
        if not self._prompt or is_empty(cell := columns.peek(self._prompt)):
            return
        written = written_messages(cell)
        repeated = self._messages(columns, self._prompt, written, separator) if written else [{"content": str(cell)}]
        said = {message["content"].strip() for message in shared}
        if all(message["content"].strip() in said for message in repeated):
            columns.take(self._prompt, "prompt")
        elif written:
            raise ValueError(
                f"'{columns.name_in_row(self._prompt)}' has turns that chosen and rejected lack, though those are "
                "whole conversations. Put all turns there, or only the answers."
            )

    def prompt_column(self, columns: Columns) -> list[Message] | None:
        chosen, rejected = (
            holdout.as_written(columns.peek(name), "assistant") or [] for name in self._answer_columns(columns)
        )
        if chosen[0]["role"] == "assistant":
            return self._instruction(columns)
        return chosen[: _common_start(chosen, rejected)] or self._instruction(columns)


def _common_start(chosen: list[Message], rejected: list[Message]) -> int:
    """Return how many messages two conversations share, short of the last of either."""
    limit = min(len(chosen), len(rejected)) - 1
    return next((index for index in range(limit) if chosen[index] != rejected[index]), limit)


def _by_rank(columns: Columns) -> list[str]:
    """Return the columns of the chosen and the rejected answer in NeMo-RL's layout, where the lower rank wins."""
    entries = structured(columns.row["completions"])
    ranks = [columns.take(f"completions.{index}.rank", "rank") for index in range(2)]
    if not isinstance(entries, list) or len(entries) != 2 or not all(isinstance(rank, int | float) for rank in ranks):
        raise ValueError("'completions' must hold two entries, each with a rank and a completion.")
    if ranks[0] == ranks[1]:
        raise NothingToLearn("ties")
    return [f"completions.{index}.completion" for index in sorted(range(2), key=ranks.__getitem__)]
