"""Turns a row of supervised data into a training sample."""

import numpy as np

from rlx.chat.format import ChatFormat
from rlx.chat.targets import tokenize_for_reward_model, tokenize_for_training
from rlx.config.algorithms import RmConfig, SftConfig
from rlx.config.schema import Config
from rlx.errors import UserError
from rlx.records import Message, Task, TokenSequence, TrainingSample


def supervised_sample(config: Config, chat_format: ChatFormat, task: Task) -> TrainingSample | None:
    """Tokenize a demonstration or a preference pair.

    Returns None if it is too long, since cutting an answer short would teach the model not to end.
    """
    try:
        answers = [_sequences(config, chat_format, task, continuation) for continuation in task._continuations]
    except (UserError, ValueError) as error:
        raise UserError(f"{task.origin}: {error}") from None
    sequences = [sequence for answer in answers for sequence in answer]
    if not all(_fits(config, chat_format, sequence) for sequence in sequences):
        return None
    if isinstance(config.algorithm, SftConfig):
        return TrainingSample(sequences)
    return TrainingSample(sequences, chosen_tokens=TrainingSample(answers[0]).trained_tokens)


def _sequences(config: Config, chat_format: ChatFormat, task: Task, continuation: list[Message]) -> list[TokenSequence]:
    algorithm, messages, tools = config.algorithm, [*task.messages, *continuation], list(task.tools)
    if isinstance(algorithm, RmConfig):
        return [tokenize_for_reward_model(chat_format, messages, tools)]
    on_last_turn = isinstance(algorithm, SftConfig) and algorithm.train_on == "last"
    first_trained = len(messages) - 1 if on_last_turn else len(task.messages)
    sequences = tokenize_for_training(chat_format, messages, first_trained, tools)
    if not config.model.masked:
        return sequences
    return [
        _padded_to_canvas(sequence, answer, config.generation.max_new_tokens, chat_format.tokenizer.max_seq_len)
        for sequence in sequences
        for answer in sequence.answers()
    ]


def _padded_to_canvas(sequence: TokenSequence, answer: slice, canvas: int, max_seq_len: int) -> TokenSequence:
    """A masked model learns where to stop from the end tokens that fill the rest of its canvas."""
    end = min(answer.start + canvas, max_seq_len)
    token_ids = np.pad(sequence.token_ids[: answer.stop], (0, max(end - answer.stop, 0)), "edge")
    return TokenSequence(token_ids, np.arange(len(token_ids)) >= answer.start)


def _fits(config: Config, chat_format: ChatFormat, sequence: TokenSequence) -> bool:
    if config.model.masked and sequence.loss_mask.sum() > config.generation.max_new_tokens:
        return False
    return len(sequence.token_ids) <= chat_format.tokenizer.max_seq_len
