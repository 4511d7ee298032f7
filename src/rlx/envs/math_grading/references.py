"""The answers that a row accepts. This runs on every row before the run starts, so it only looks at text."""

import re
from collections.abc import Sequence
from decimal import Decimal

from rlx.envs.math_grading.extraction import expressions_in, marked_answer
from rlx.envs.math_grading.spelling import MAX_CHARACTERS, has_prose, spellings
from rlx.records import Task

_INTEGER = re.compile(r"-?\d+")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
# What spreadsheets make of numbers: the pattern, and what is wrong with it.
_AMBIGUOUS = (
    (
        r"\( ?[$€£]?(?:[\d.]+|[\d,]+\.\d\d(?<!,\d\.\d\d)(?<!,\d\d\.\d\d))%? ?\)",
        "may be negative, as in accounts, or not",
    ),
    (r"[$€£]?\d[\d.,]* ?[-\u2212]", "ends in a minus sign"),
    (r"-?\d{1,3}(?:[. \u00a0\u202f]\d{3})+,\d+(?:\s?[€%]|\s[^\W\d]+)?", "may have a decimal comma, or be a list"),
    (
        rf"\d\d?-{_MONTH}(?:-\d+)?|{_MONTH}-\d\d|\d\d?/\d\d?/\d{{4}}|\d{{4}}-\d\d-\d\d(?:[ T][\d:]+)?",
        "looks like a date",
    ),
    (r"-?\d\.\d{5}(?-i:E)\+1[1-9]", "has lost digits, as large numbers do in a spreadsheet"),
    (r"#[A-Z/0]+[!?]?|nan|n/a|null", "stands for a missing value"),
)
_WORKED_SOLUTION_WORDS = 60


def accepted_answers(task: Task) -> list[str]:
    """Return the answers of which any one is right.

    Raises ValueError, with the remedy, for a row that leaves that in doubt.
    """
    if task.answer is None:
        raise ValueError(
            "no answer, which grading as maths needs. Add one, name its column in data.answer_key, or choose "
            "another env, such as function or prompts."
        )
    answers = [_answer_in(reference.strip()) for reference in task._references or [task.answer]]
    if task.row.get("is_multiple_answer") is True:  # OlympiadBench's mark of an answer with several parts
        return [re.sub(r"(?<=\d),(?=\d)", ", ", ", ".join(answers))]
    # In verl's layout, as in Skywork-OR1, a list always holds alternatives.
    if len(answers) > 1 and "reward_model" not in task.row and _are_different_numbers(answers):
        raise ValueError(
            f"the answers {answers!r:.80} are different numbers, so they may be alternatives or the parts of one "
            f"answer. Write parts as one text, such as {', '.join(answers)!r:.80}, and list alternatives under "
            "reward_model.ground_truth."
        )
    return [reading for answer in answers for reading in _readings(answer)]


def _answer_in(reference: str) -> str:
    if _INTEGER.fullmatch(reference):  # most rows, so they are spared the rest
        return reference
    if re.match(r'\[?\{"[^"]*": ', reference):
        raise ValueError(
            f"the answer {reference!r:.80} is an object. Name the field that holds the result, as in "
            "data.answer_key=answer.value, or grade it with env=function."
        )
    for pattern, fault in _AMBIGUOUS:
        if re.fullmatch(pattern, reference, re.IGNORECASE):
            raise ValueError(f"the answer {reference!r} {fault}. Write it plainly, such as 7, -7, 1234.5 or 1/2.")
    answer = marked_answer(reference)
    if answer is None and "\\boxed" in reference:
        raise ValueError(f"the answer {reference!r:.80} has a \\boxed{{}} that is empty or not closed. Complete it.")
    if answer is None and len(re.findall(r"(?<!\\)\b[A-Za-z]{2,}", reference)) > _WORKED_SOLUTION_WORDS:
        raise ValueError(
            f"the answer {reference!r:.80} is a long text with no result marked. Put the result in \\boxed{{}}, or "
            "name the column that holds it in data.answer_key."
        )
    answer = answer or _only_expression_of_sentence(reference) or reference
    if len(answer) > MAX_CHARACTERS:
        raise ValueError(
            f"the answer {answer!r:.80} has over {MAX_CHARACTERS} characters. Shorten it, or drop the row."
        )
    if not re.search(r"[^\W_]|[∞∅<=>≤≥≠]", answer):
        raise ValueError(f"the answer {reference!r:.80} holds no number, formula or word. Correct it, or drop the row.")
    return answer


def _only_expression_of_sentence(text: str) -> str | None:
    if not re.fullmatch(r"[A-Z][a-z]* .*\.", text) or not has_prose(text):
        return None
    expressions = expressions_in(text)
    return expressions[0] if len(expressions) == 1 else None


def _readings(answer: str) -> list[str]:
    """Benchmarks write the list of 3 and 5 as "3,5", and much of the world writes 3.5 so. Both earn the reward."""
    if decimal := re.fullmatch(r"(-?\d+),(\d\d?|\d{4,})(?:\s?[€%]|\s[^\W\d]+)?", answer):
        is_list = len(decimal[1]) > 3 and len(decimal[2]) > 3
        return [answer] if is_list else [answer, answer.replace(",", ".")]
    if re.fullmatch(r"\d\d?(?:,\d\d)+,\d{3}", answer):  # India's way to group digits
        return [answer, answer.replace(",", "")]
    if re.fullmatch(r"\([1-9]\d{0,2}(?:,\d{3})+\)", answer):  # a pair, or a negative number in accounts
        return [answer, f"-{answer[1:-1]}"]
    return [answer]


def _are_different_numbers(answers: Sequence[str]) -> bool:
    """Tell whether they are plain numbers, and further apart than two roundings of one result."""
    numbers = []
    slack = Decimal(0)
    for answer in answers:
        number = re.fullmatch(r"(?:\w ?= ?)?(-?\d+(\.\d+)?)(?:/([1-9]\d*))?", spellings(answer)[0])
        if not number:
            return False
        numbers.append(Decimal(number[1]) / Decimal(number[3] or 1))
        if number[2]:
            slack = max(slack, Decimal(10) ** (1 - len(number[2])))
    if slack:
        slack = max(slack, max(map(abs, numbers)) / 20)
    return max(numbers) - min(numbers) > slack
