"""Scores an answer with reasoning-gym's scorers, without letting them run the model's text as a program."""

import ast
import re
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Scorer = Callable[[str, dict[str, Any]], float]  # takes the answer and the library's entry

# These scorers give the answer to eval, to read a list.
_READ_LISTS = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
# These give it to sympy's parse_expr, which calls eval too.
_READ_FORMULAS = (
    "countdown",
    "intermediate_integration",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
)
_FUNCTION = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|cbrt|[Aa]bs|pi|Rational")
_NAN = re.compile(r"(?<![a-z])nan[ij]?(?![a-z])", re.IGNORECASE)


def scorer_of(name: str, dataset: Any) -> Scorer:
    """The scorer raises an exception for some answers that it cannot read. This may change the data set's module."""
    if name in _READ_LISTS:
        vars(sys.modules[type(dataset).__module__])["eval"] = ast.literal_eval
    scorer: Scorer = _CORRECTED_SCORERS.get(name, dataset.score_answer)

    def score(answer: str, entry: dict[str, Any]) -> float:
        reference = str(entry["answer"])
        if name in _READ_FORMULAS and not _is_formula(answer, reference):
            raise ValueError("the answer is no plain formula")
        # A NaN is never too far from a number, so scorers that allow for rounding would give it the full reward.
        if _NAN.search(answer) and re.search(r"\d", reference) and not _NAN.search(reference):
            raise ValueError("the answer is not a number")
        return float(scorer(answer, entry))

    return score


def _is_formula(answer: str, reference: str) -> bool:
    """Without strings, and with no names but those of mathematics, eval can reach nothing outside sympy."""
    if not re.fullmatch(r"[A-Za-z0-9\s.,+\-*/^()!]*", answer, re.ASCII):
        return False
    names = set(re.findall("[A-Za-z]{2,}", answer)) - set(re.findall("[A-Za-z]{2,}", reference))
    return all(map(_FUNCTION.fullmatch, names))


def _score_halting(answer: str, entry: dict[str, Any]) -> float:
    """The library compares bool(answer), so it gives 1 for any text."""
    return float(answer.lower() == entry["answer"].lower())


def _score_puzzle24(answer: str, entry: dict[str, Any]) -> float:
    """The library gives 1 for any four numbers that make 24, also if they are not the puzzle's."""
    from sympy import parse_expr

    numbers = sorted(map(int, re.findall(r"\d+", answer)))
    is_arithmetic = re.fullmatch(r"[\d\s+\-*/()]+", answer) and "**" not in answer and "//" not in answer
    return float(bool(is_arithmetic) and numbers == sorted(entry["metadata"]["numbers"]) and parse_expr(answer) == 24)


def _score_probability(answer: str, entry: dict[str, Any]) -> float:
    """The library gives 1 for any start of the reference, such as 0. Its tolerance is kept."""
    return float(abs(Fraction(answer) - Fraction(entry["answer"])) <= 1e-4)


def _score_first_number(answer: str, entry: dict[str, Any]) -> float:
    """The library drops the number's sign, and all from its first comma on."""
    number = re.search(r"-?\d+(?:,\d{3})*(?:\.\d+)?", answer.replace("$", ""))
    return float(number is not None and float(number[0].replace(",", "")) == float(entry["answer"]))


_CORRECTED_SCORERS: dict[str, Scorer] = {
    "coin_flip": _score_probability,
    "game_of_life_halting": _score_halting,
    "gsm_symbolic": _score_first_number,
    "puzzle24": _score_puzzle24,
}
