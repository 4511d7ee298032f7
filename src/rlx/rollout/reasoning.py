"""Tells a model's final answer from the reasoning before it."""

import re

# The patterns that open and close each family's reasoning.
_MARKS = (
    (r"<think>", r"</think>"),  # Qwen, DeepSeek, GLM, Nemotron and most others
    (r"<thinking>", r"</thinking>"),
    (r"<thought>", r"</thought>"),  # EXAONE Deep
    (r"<seed:think>", r"</seed:think>"),  # Seed-OSS
    (r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    (r"◁think▷", r"◁/think▷"),  # Kimi-VL
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Cohere
    (r"<\|channel>", r"<channel\|>"),  # Gemma 4
    (r"<\|channel\|>", r"<\|channel\|>final.{0,40}?<\|message\|>"),  # gpt-oss, where only one channel is the answer
)
_OPENING = re.compile("|".join(opening for opening, _ in _MARKS))
_CLOSING = re.compile("|".join(closing for _, closing in _MARKS))
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][\w▁]{2,40}[|\uff5c]>|<turn\|>|<end_of_turn>|<(?:seed:)?eos>|</s>")


def final_answer(text: str) -> str:
    """What follows the last block of reasoning, without special tokens. It is empty while a block is still open.

    A closing mark needs no opening one, since some chat templates write that into the prompt.
    """
    answer = _CLOSING.split(text)[-1]
    if _OPENING.search(answer):
        return ""
    return _SPECIAL_TOKEN.sub(" ", answer).strip()
