"""Finds the answer that a text gives. Answers that stand side by side are one list, so hedging earns nothing."""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass

from rlx.envs.math_grading.spelling import CHOICE, has_prose

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")
_UNBRACED = re.compile(r"[^\s$]+(?=[\s$])")
_PERCENT_SIGN = re.compile(r"\$? ?(?:\\?%|percent\b)")
_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_STATEMENT = re.compile(
    r"####(?=[ \t]*[^\sA-Za-z*#])(?![ \t]*\d+[.)] +[^\W\d])[ \t]*"  # GSM8K's mark, and not a heading in Markdown
    r"|(?:(?<!this )\b(?:final )?answer(?:[*_]{0,2} ?:| is\b:?|[*_]{0,2}[ \t]*(?=\n))|答案[是为:\uff1a]+)[*_\s]*",
    re.IGNORECASE,
)
_FORMULA = r"\$\$[^$]+\$\$|\\\[.{1,2000}?\\\]|\\\(.{1,2000}?\\\)|(?<![\\\d])\$(?:\\\$|[^$\n])+\$(?!\d)"
_FORMULA_OR_SENTENCE_END = re.compile(rf"{_FORMULA}|(?P<end>\n|(?<!\.\w)\.[*_]*\s|。)", re.DOTALL)
_NUMBER = (
    r"(?:\d{1,3}(?:(?:[, \u00a0\u2009\u202f]|\{,\}|,\\!)\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d+)?"
    r"(?: \d+/\d+|[¼-¾⅐-⅞⁻⁰¹²³⁴-⁹]+)?(?: ?\\?%| percent\b| (?:thousand|million|billion|trillion)\b)?"
)
_COMMAND = r"\\(?:[dt]?frac|sqrt|pi)(?![a-z])(?:\{(?:[^{}]|\{[^{}]*\})*\})*"
_TERM = rf"[-\u2212]?(?:\\?\$|[€£¥√])?(?:{_NUMBER}|{_COMMAND}|π)(?: ?(?:{_COMMAND}|π|√\d+))*"
_OPERATOR = r"(?: ?(?:[-+/^=≈:\u2212\u00d7÷·]|\*(?!\*)|\\times|\\cdot) ?| x )"
_OPERAND = rf"(?:{_TERM}|\{{{_TERM}\}}|\( ?{_TERM}(?:(?:{_OPERATOR}|, ?){_TERM})* ?\))"
_EXPRESSION = re.compile(
    rf"(?P<formula>{_FORMULA})|(?<![A-Za-z\d_^.]){_OPERAND}(?:(?!: ){_OPERATOR}{_OPERAND})*", re.DOTALL
)
_DECORATION = re.compile(r"\\(?:q?quad|text\w*|mbox|[,;:! ()\[\]])|[$*{}]")
_CONNECTIVES = re.compile(r"(?:[\s,;/&]|\b(?:and|or)\b|或|和|\b\w(?:_\w)? ?=)*", re.IGNORECASE)
_DOUBT = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also )?be)\b", re.IGNORECASE)
_CONCLUSION = re.compile(
    r"\b(?:so|thus|then|hence|therefore|final|rather|wait|actually|wrong|mistake|correct\w*)\b", re.IGNORECASE
)
_ALTERNATIVE = r"[\s$*,(]*or(?: maybe| perhaps| possibly)?[\s$*]+"
_ALTERNATIVE_AFTER = re.compile(rf"(?:\\[)\]])?{_ALTERNATIVE}(?:\\\()?\s*({_TERM}(?:/\d+)?)(?! ?[\w=])")
_ALTERNATIVE_BEFORE = re.compile(rf"(?<![\w^/.])({_TERM}(?:/\d+)?)(?:\\\))?{_ALTERNATIVE}(?:\\\()?\s*$")
# What makes a text more than one formula.
_PUNCTUATION = re.compile(r"\.\s|^\w+: |\d!$|^[-\d.]+ \([^a-z]*\)\.?$|#|^<.+>$")
_BOLD = re.compile(r"(?<![\w)])\*\*([^*:\n]+)\*\*(?![\w:])")
# Before the last number of "2 hours, or 120 minutes" and of "6 times 7, or 42".
_RESTATED = re.compile(r"(?:[a-z]|\b(?:plus|minus|times|by|than|of the) \S+), or (?:about |approximately )?$")
# Before a number that is denied, is only a bound, or is the tail of a formula.
_NOT_A_RESULT = re.compile(r"(?:\b(?:not|than|negative|sqrt)|n't(?: be)?|(?<![A-Za-z'])[a-z](?:\^\d)? [-+/])[\s*(]+$")
_WORD_ANSWER = re.compile(
    r"^\(?([^\W\d]+)\)?(?:,? (?:because|since)\b)|^((?i:yes|no|true|false)),(?! ?(?i:or|yes|no)\b)"
    r"|\b(?:option|choice)(?: is)? \(?([A-E])\)?\.?$"
)
_NEARBY = 60  # characters between two answers that are given together


@dataclass(frozen=True)
class _Span:
    """This is a part of the text, with the answer that it gives."""

    start: int
    end: int
    answer: str | None  # None if the mark is never closed


def extract_answer(text: str, *, cut_off: bool = False, allow_phrase: bool = False) -> str | None:
    """Return the marked answer, or else the last expression of a text that was not cut off.

    With `allow_phrase` the answer may be a phrase. Otherwise "the answer is helpful" states no answer.
    """
    marks = _marks(text, cut_off, allow_phrase)
    if marks or cut_off:
        return _together(text, marks, _marks_belong_together)
    return _in_phrase(text, allow_phrase, leading=False)


def marked_answer(text: str) -> str | None:
    """Return the answer in tags, in a box or after words such as "Answer:"."""
    return _together(text, _marks(text, cut_off=False, allow_phrase=True), _marks_belong_together)


def expressions_in(text: str) -> list[str]:
    return [span.answer or "" for span in _expressions(text)]


def _marks(text: str, cut_off: bool, allow_phrase: bool) -> list[_Span]:
    if tags := [tag for tag in _TAGS.finditer(text) if tag[1].strip()]:  # empty ones repeat the prompt
        return [_Span(*tag.span(), extract_answer(tag[1], allow_phrase=True)) for tag in tags]
    boxes = _boxes(text)
    if not boxes:
        return _statements(text, 0, cut_off, allow_phrase)
    later = _statements(text, boxes[-1].end, cut_off, allow_phrase=False)
    return [span for span in later if _replaces_a_box(text[span.start : span.end])] or boxes


def _replaces_a_box(statement: str) -> bool:
    """Tell whether it states only a number or a formula, which "let us check the answer: 9 + 7" does not."""
    stated = _STATEMENT.split(statement)[-1]
    is_mention = statement.startswith("answer") and not statement.startswith("answer is")
    return not is_mention and not has_prose(stated) and bool(re.search(r"[\d\\]", stated))


def _boxes(text: str) -> list[_Span]:
    boxes: list[_Span] = []
    position = 0
    closing_braces = _closing_braces(text)
    while box := _BOX.search(text, position):
        start, position = box.span()
        if position in closing_braces:
            answer = text[position + 1 : closing_braces[position]]
            position = closing_braces[position] + 1
            answer = _together(answer, _boxes(answer), lambda gap: True) or answer
        elif not text.startswith("{", position) and (word := _UNBRACED.match(text, position)):
            answer = word[0]
            position = word.end()
        else:
            boxes.append(_Span(start, position, None))
            continue
        if not answer.strip():  # "put the answer in \boxed{}", repeated from the prompt
            continue
        if sign := _PERCENT_SIGN.match(text, position):
            answer = answer + r"\%"
            position = sign.end()
        if before := _ALTERNATIVE_BEFORE.search(_before(text, start)):
            answer = f"{answer}, {before[1]}"
        if after := _ALTERNATIVE_AFTER.match(text, position):
            answer = f"{answer}, {after[1]}"
        boxes.append(_Span(start, position, answer.strip()))
    return boxes


def _closing_braces(text: str) -> dict[int, int]:
    """Map the position of each opening brace to that of the brace that closes it."""
    pairs = {}
    opened = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened:
            pairs[opened.pop()] = brace.start()
    return pairs


def _statements(text: str, start: int, cut_off: bool, allow_phrase: bool) -> list[_Span]:
    """Find statements such as "Answer: 5".

    Each runs to the end of its sentence. In a text that was cut off, the last sentence may lack a digit.
    """
    spans = []
    last_digit = _last_digit(text)
    while statement := _STATEMENT.search(text, start):
        ends = (match for match in _FORMULA_OR_SENTENCE_END.finditer(text, statement.end()) if match["end"])
        end = next(ends, None)
        if cut_off and not end:
            break
        start = end.start() if end else len(text)
        sentence = _STATEMENT.split(text[statement.end() : start])[-1]  # "Answer: the answer is 5"
        if start < last_digit and _may_open_the_working(statement[0], sentence):
            continue
        if answer := _in_phrase(sentence, allow_phrase, leading=True):
            spans.append(_Span(statement.start(), start, answer))
    return spans


def _may_open_the_working(mark: str, sentence: str) -> bool:
    """Tell whether it is like "Answer: Jo has 5 apples", which "She buys 2 and has 7" may follow."""
    if " is" in mark or mark.lower().startswith("final") or _BOLD.search(sentence):
        return False
    return has_prose(sentence) and not _EXPRESSION.match(sentence)


def _in_phrase(text: str, allow_phrase: bool, *, leading: bool) -> str | None:
    """With `leading`, an expression that opens the phrase is the answer, and the rest explains it."""
    text = _emphasised(text).strip().strip("*_").strip()
    spans = _expressions(text)
    if re.fullmatch(r"[\d\s]+", text):
        return " ".join(text.split())
    if allow_phrase and (word := _WORD_ANSWER.search(text.replace("**", ""))):
        return word[word.lastindex or 0]
    is_one_line = "\n" not in text
    if allow_phrase and is_one_line and CHOICE.fullmatch(text):
        return text
    if is_one_line and not has_prose(text) and re.search(r"[^\W_]", text) and not _PUNCTUATION.search(text):
        return text
    if not spans:
        return text if allow_phrase and is_one_line and text else None
    if leading and spans[0].start == 0:
        count = 1
        while count < len(spans) and _expressions_belong_together(text[spans[count - 1].end : spans[count].start]):
            count += 1
        rest_of_clause = text[spans[count - 1].end :].partition(",")[0]
        is_working = "=" in rest_of_clause and count < len(spans)
        if not is_working or re.search(r"\b(?:because|since|as)\b|\(", text):  # "3 boxes x 4 = 12" is working
            spans = spans[:count]
    elif len(spans) > 1 and text[spans[-2].end : spans[-1].start] == ", " and has_prose(text[spans[-1].end :]):
        spans = spans[-1:]  # "After selling 3, 42 apples are left."
    elif _RESTATED.search(_before(text, spans[-1].start)):
        spans = spans[-1:]
    if _NOT_A_RESULT.search(_before(text, spans[-1].start)):
        return None
    return _together(text, spans, _expressions_belong_together)


def _before(text: str, position: int) -> str:
    return text[max(0, position - _NEARBY) : position]


def _emphasised(text: str) -> str:
    """Ends "Jo earns **$18** in 2 days" at the result, if that is the last line with a number."""
    line_start = text.rfind("\n", 0, _last_digit(text) + 1) + 1
    results = [bold for bold in _BOLD.finditer(text, line_start) if _EXPRESSION.match(bold[1])]
    if not results or _DOUBT.search(text, results[-1].end()) or "=" in text[results[-1].end() :]:
        return text
    return text[: results[-1].end()]


def _last_digit(text: str) -> int:
    return max(map(text.rfind, string.digits))


def _expressions(text: str) -> list[_Span]:
    spans = []
    position = 0
    while match := _EXPRESSION.search(text, position):
        expression = match[0]
        position = match.end()
        if match["formula"] and re.match(r"\$\d", expression) and has_prose(expression):  # two prices, and no formula
            position = match.start() + 1
            continue
        line_goes_before = text[max(0, match.start() - 3) : match.start()].rpartition("\n")[2].strip()
        if not match["formula"] and line_goes_before and "=" in expression:
            expression = expression.partition("=")[2]  # in "20% of 50 = 10", the left side is more than "50"
            if "(" not in expression:
                expression = expression.removesuffix(")")
        spans.append(_Span(match.start(), position, expression.strip()))
    return spans


def _together(text: str, spans: list[_Span], belong_together: Callable[[str], bool]) -> str | None:
    """Return the last answer, as a list with those before it that are given together with it."""
    if not spans or spans[-1].answer is None:
        return None
    first = len(spans) - 1
    while first and belong_together(text[spans[first - 1].end : spans[first].start]):
        first -= 1
    return ", ".join(dict.fromkeys(span.answer for span in spans[first:] if span.answer))


def _marks_belong_together(gap: str) -> bool:
    gap = _DECORATION.sub(" ", gap)
    gap = re.sub(r"[-•]|\d+[.)]| +", " ", gap).strip(" ")  # bullets
    if _CONNECTIVES.fullmatch(gap.replace(".", " ")):
        return True
    if _CONCLUSION.search(gap):
        return False
    if len(gap) > _NEARBY:
        return bool(re.fullmatch(r"[, ]*or\b[^.\n]*", gap))
    return bool(_DOUBT.search(gap) or re.fullmatch(r"[^.\n]*\band\b[^.\n]*|\W*\w+\W*", gap))


def _expressions_belong_together(gap: str) -> bool:
    if gap == " ":
        return True
    gap = _DECORATION.sub(" ", gap)
    if "\n" not in gap and gap.strip() and _CONNECTIVES.fullmatch(gap):
        return True
    return len(gap) <= _NEARBY // 2 and bool(_DOUBT.search(gap)) and not _CONCLUSION.search(gap)
