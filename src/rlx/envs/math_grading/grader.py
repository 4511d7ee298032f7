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
class GradeResult:
    """This is the outcome of comparing one answer with its references."""

    correct: bool = False
    extracted: str | None = None  # what was taken for the answer
    value: str | None = None  # equal for the spellings of one value
    unreadable_reference: str | None = None  # why, if that leaves open whether the answer is correct


class MathGrader:
    """The grader extracts the answer from a reply, and compares it with the references through sympy."""

    def __init__(self) -> None:
        # Imported here, since the driver imports this module too and has no use for sympy.
        from rlx.envs.math_grading import comparison, values

        self._comparison = comparison
        self._values = values
        self._read = functools.lru_cache(maxsize=1024)(values.read_value)  # a group's answers share their reference
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off
        # The first call builds the parsers, which should not count against an answer's time.
        if not self.grade(r"\boxed{\frac{(x+1)^2}{\sqrt{4}}}", ["0.5x^2+x+1/2"]).correct:
            raise RuntimeError("The maths grader rejects a right answer. Reinstall math-verify and sympy.")

    @classmethod
    def with_memory_limit(cls) -> Self:
        """Build a grader for a process that does nothing else. An answer that needs more meets a MemoryError."""
        grader = cls()
        limit_memory_growth(_MEMORY_FOR_AN_ANSWER)
        return grader

    def grade(self, text: str, references: Sequence[str], cut_off: bool = False) -> GradeResult:
        """`text` is the reply without its reasoning. Any one of the references is right."""
        expected = [spelling for reference in references for spelling in spellings(reference)]
        allow_phrase = any(has_prose(spelling) or spelling.isalpha() for spelling in expected)
        try:
            extracted = extract_answer(text, cut_off=cut_off, allow_phrase=allow_phrase)
            found = _readings(extracted or "")
        except (MemoryError, RecursionError):
            return GradeResult()
        if not any(found):
            return GradeResult()
        right = GradeResult(True, extracted, expected[0])  # all right answers cast the same vote
        if set(map(_without_spaces, expected)) & set(map(_without_spaces, found)):
            return right
        read_errors = {spelling: self._why_unreadable(spelling) for spelling in expected}
        try:
            value = self._vote_if_wrong([spelling for spelling in expected if not read_errors[spelling]], found)
        except (MemoryError, RecursionError):
            value = _without_spaces(found[0])
        if value is None:
            return right
        unreadable_reference = read_errors[expected[0]] if all(read_errors.values()) else None
        return GradeResult(False, extracted, value, unreadable_reference)

    def unreadable(self, references: Sequence[str]) -> str | None:
        """Tell why none of the references can be read as a value, or None if one can."""
        read_errors = [self._why_unreadable(spelling) for reference in references for spelling in spellings(reference)]
        return read_errors[0] if all(read_errors) else None

    def _why_unreadable(self, spelling: str) -> str | None:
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
    """Return the spellings of a model's answer, in which a comma between digits may have either of two meanings."""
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
