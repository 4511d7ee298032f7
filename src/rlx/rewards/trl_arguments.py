"""Builds the arguments that TRL's GRPOTrainer would give a reward function for a group."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from rlx.chat.tokenizer import ModelTokenizer
from rlx.records import Episode, Message, Task


def trl_arguments(
    tokenizer: ModelTokenizer, task: Task, episodes: Sequence[Episode], steps: int, columns: Sequence[str] = ()
) -> dict[str, Any]:
    """TRL's data is a table, so any of the data's `columns` that this row lacks is None."""
    count = len(episodes)
    row = dict.fromkeys(columns) | task.row
    arguments = {name: [value] * count for name, value in row.items() if name not in ("prompt", "completion")}
    if isinstance(prompt := task.row.get("prompt"), str):  # what TRL calls the standard format
        arguments["prompts"] = [prompt] * count
        arguments["completions"] = [tokenizer.without_special_tokens(episode.completion) for episode in episodes]
    else:
        arguments["prompts"] = [episode.messages[: episode.first_answer] for episode in episodes]
        arguments["completions"] = [_answers(tokenizer, task, episode) for episode in episodes]
    arguments["completion_ids"] = list(map(_completion_ids, episodes))
    step = min(int(episode.versions.min(initial=steps)) for episode in episodes)
    return arguments | {"trainer_state": SimpleNamespace(global_step=step, max_steps=steps)}


def _completion_ids(episode: Episode) -> list[int]:
    """Return all after the prompt, results of tools included. An episode that branches has only the model's turns."""
    first, *others = episode.sequences
    if not others and first.loss_mask.any():
        return first.token_ids[first.loss_mask.argmax() :].tolist()
    turns = [sequence.token_ids[span] for sequence in episode.sequences for span in sequence.answers()]
    return [token for turn in turns for token in turn.tolist()]


def _answers(tokenizer: ModelTokenizer, task: Task, episode: Episode) -> list[Message]:
    messages = list(map(dict, episode.messages[episode.first_answer :]))
    answers = [message for message in messages if message["role"] == "assistant"]
    for answer in answers:
        answer["content"] = tokenizer.without_special_tokens(answer["content"])
    if getattr(tokenizer.pretrained, "response_template", None) is None:
        return messages
    # TRL has such a tokenizer parse each answer, which takes the reasoning out of the content.
    turns = [(sequence.token_ids, span) for sequence in episode.sequences for span in sequence.answers()]
    for answer, (token_ids, span) in zip(reversed(answers), reversed(turns), strict=False):
        try:
            parsed = tokenizer.pretrained.parse_response(
                token_ids[span].tolist(), prefix=token_ids[: span.start].tolist(), tools=list(task.tools) or None
            )
        except (ValueError, TypeError):  # a malformed call, whose plain text TRL shows too
            continue
        content = (parsed.get("content") or "").removesuffix(tokenizer.pretrained.eos_token or "")
        answer.update(parsed, content=content)
    return messages
