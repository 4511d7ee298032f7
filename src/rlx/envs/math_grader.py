"""Compares an answer with the reference. It runs in a process of its own, since sympy can spin without end."""

import logging
import re
import unicodedata
from decimal import Decimal

_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?(E[+-]?\d{1,3}|e[+-]\d{2,3})?")


class MathGrader:
    def __init__(self) -> None:
        import math_verify

        self._library = math_verify
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off
        self.grade("1", "1")  # the first call builds the parsers, which should not count against an answer's time

    def grade(self, completion: str, answer: str) -> tuple[bool, str | None]:
        """Whether the completion is right, and what was taken for its answer."""
        number = unicodedata.normalize("NFKC", answer).replace("\N{MINUS SIGN}", "-")
        if _NUMBER.fullmatch(number):  # as spreadsheets write them, which LaTeX would read as a list or with Euler's e
            answer = format(Decimal(number.replace(",", "")), "f")
        delimited = "\\boxed" in answer or re.search(r"(?<!\\)\$.+\$|\\\(|\\\[", answer, re.DOTALL)
        expected = self._library.parse(answer if delimited else f"\\boxed{{{answer}}}", parsing_timeout=None)
        found = self._library.parse(completion, parsing_timeout=None)
        return self._library.verify(expected, found, timeout_seconds=None), str(found[-1]) if found else None
