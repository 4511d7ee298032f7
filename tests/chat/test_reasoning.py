import pytest

from rlx.chat.reasoning import final_answer

ANALYSIS = "<|channel|>analysis<|message|>Maybe 3.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "text",
    [
        "It is 4.",
        "<think>\nMaybe 3.\n</think>\n\nIt is 4.",
        "Maybe 3.</think>It is 4.<|im_end|>",
        "<think>Maybe 3.</think>Or 5? <think>No.</think>It is 4.",
        "[THINK]Maybe 3.[/THINK]It is 4.</s>",
        "<seed:think>Maybe 3.</seed:think>It is 4.",
        "<|START_THINKING|>Maybe 3.<|END_THINKING|><|START_RESPONSE|>It is 4.<|END_RESPONSE|>",
        "<|channel>thought\nMaybe 3.\n<channel|>It is 4.<turn|>",
        ANALYSIS + "<|channel|>final<|message|>It is 4.<|return|>",
        "<|channel|>final <|constrain|>text<|message|>It is 4.",
    ],
)
def test_the_answer_is_what_follows_the_reasoning(text):
    assert final_answer(text) == "It is 4."


@pytest.mark.parametrize(
    "text",
    [
        "<think>\nIt is 4.",
        "Well. [THINK]It is 4.",
        "<seed:think>It is 4.",
        "<think>Maybe 3.</think>It is 4. <think>Or is it",
        "<|channel>thought\nIt is 4.",
        ANALYSIS,
        ANALYSIS + "<|channel|>commentary to=python<|message|>print(4)",
        ANALYSIS + "<|channel|>final",
    ],
)
def test_open_reasoning_has_no_answer(text):
    assert final_answer(text) == ""


def test_inequalities_and_bars_are_not_special_tokens():
    assert final_answer("0<|x|<1 and 2<|y|>1") == "0<|x|<1 and 2<|y|>1"
