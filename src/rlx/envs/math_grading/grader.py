"""Compares an answer with the references. It runs in a process of its own, since sympy can spin without end."""

import functools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rlx.envs.math_grading.extraction import extract_answer
from rlx.envs.math_grading.spelling import MAX_CHARACTERS, has_prose, spellings
from rlx.process.limits import limit_memory_growth

_MEMORY_FOR_AN_ANSWER = 2**30  # bytes


@dataclass(frozen=True)
class Verdict:
    correct: bool = False
    extracted: str | None = None  # what was taken for the answer
    value: str | None = None  # equal for the spellings of one value
    unreadable_reference: str | None = None  # why, if that leaves open whether the answer is correct


class MathGrader:
    def __init__(self) -> None:
        # Imported here, since the driver imports this module too and has no use for sympy.
        from rlx.envs.math_grading import comparison, values

        self._comparison, self._values = comparison, values
        self._read = functools.lru_cache(maxsize=1024)(values.read_value)  # a group's answers share their reference
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off
        # The first call builds the parsers, which should not count against an answer's time.
        if not self.grade(r"\boxed{\frac{(x+1)^2}{\sqrt{4}}}", ["0.5x^2+x+1/2"]).correct:
            raise RuntimeError("The maths grader rejects a right answer. Reinstall math-verify and sympy.")

    @classmethod
    def with_memory_limit(cls) -> Self:
        """For a process that does nothing else. An answer that needs more meets a MemoryError."""
        grader = cls()
        limit_memory_growth(_MEMORY_FOR_AN_ANSWER)
        return grader

    def grade(self, text: str, references: Sequence[str], cut_off: bool = False) -> Verdict:
        """`text` is the reply without its reasoning. Any one of the references is right."""
        expected = [spelling for reference in references for spelling in spellings(reference)]
        in_words = any(has_prose(spelling) or spelling.isalpha() for spelling in expected)
        try:
            extracted = extract_answer(text, cut_off=cut_off, in_words=in_words)
            found = _readings(extracted or "")
        except (MemoryError, RecursionError):
            return Verdict()
        if not any(found):
            return Verdict()
        right = Verdict(True, extracted, expected[0])  # all right answers cast the same vote
        if set(map(_without_spaces, expected)) & set(map(_without_spaces, found)):
            return right
        faults = {spelling: self._fault_of(spelling) for spelling in expected}
        try:
            value = self._vote_if_wrong([spelling for spelling in expected if not faults[spelling]], found)
        except (MemoryError, RecursionError):
            value = _without_spaces(found[0])
        if value is None:
            return right
        return Verdict(False, extracted, value, next(iter(faults.values())) if all(faults.values()) else None)

    def unreadable(self, references: Sequence[str]) -> str | None:
        """Why none of the references can be read as a value, or None if one can."""
        faults = [self._fault_of(spelling) for reference in references for spelling in spellings(reference)]
        return faults[0] if all(faults) else None

    def _fault_of(self, spelling: str) -> str | None:
        try:
            self._read(spelling)
        except self._values.UnreadableError as error:
            return str(error)
        except (MemoryError, RecursionError):
            return "it is too large to evaluate"
        return None

    def _vote_if_wrong(self, expected: Sequence[str], found: Sequence[str]) -> str | None:
        answers = []
        for spelling in found:
            try:
                answers.append(self._read(spelling))
            except self._values.UnreadableError:
                continue
        if any(self._comparison.same(self._read(spelling), answer) for spelling in expected for answer in answers):
            return None
        if not answers:
            return _without_spaces(found[0])
        if any(self._comparison.asks_for_equation(self._read(spelling)) for spelling in expected):
            return self._comparison.equation_vote(answers[0])
        return self._comparison.vote(answers[0])


def _readings(answer: str) -> list[str]:
    """The spellings of a model's answer, in which a comma between digits may have either of two meanings."""
    if len(answer) > MAX_CHARACTERS:
        return []
    readings = spellings(answer)
    if re.fullmatch(r"\d+(?:,\d{3})+", answer):  # "100,200" may be a list too
        return [*readings, answer.replace(",", ", ")]
    if re.fullmatch(r"-?\d+,\d\d?", readings[0]):  # and "2,75" a decimal
        return [*readings, readings[0].replace(",", ".")]
    return readings


def _without_spaces(spelling: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", spelling)
