"""Rewrites the many ways in which models and data files spell an answer as plain LaTeX."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

MAX_CHARACTERS = 2000  # of an answer. Some of the rules take quadratic time.

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}", "-"),
        **dict.fromkeys("\N{MULTIPLICATION SIGN}·⋅", r" \cdot "),
        **dict.fromkeys("€£¥₹\N{ZERO WIDTH SPACE}", ""),
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{FRACTION SLASH}": "/",
        "\N{UNION}": r" \cup ",
        "。": ".",
        "÷": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "≤": r" \le ",
        "≥": r" \ge ",
        "≠": r" \ne ",
        "≈": r" \approx ",
        "±": r" \pm ",
        "∈": r" \in ",
        "∅": r"\emptyset ",
        "°": r"^\circ ",
    }
)
_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp"
_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_TEXT = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|mbox|mathrm)\s*"
_GROUP = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
_DOMAIN = r"(?:(?:arbitrary|real|positive|natural|integers?|numbers?|constant) ?)*"
_POWER = r"(?:\^\s*\{?\s*-?\d\s*\}?)?"
_ITEM_END = r"(?=\s*(?:$|[,;=)]|\\approx))"
_NOT_A_UNIT = r"(?![^\d,]*\b(?:not|no|wrong|incorrect|than|least|most|squared|cubed|factorial|halves|thirds)\b)"
_TEXT_UNIT = rf"{_TEXT}\{{{_NOT_A_UNIT}(?!\s*[ei]\s*\}})(?:[^{{}}\d^,]|\^\{{?-?\d\}}?)+\}}{_POWER}"
_QUANTITY = r"-?[\d.,]+(?: ?\\(?:cdot|times) ?10\^\{?-?\d+\}?)?"
_LETTER_UNITS = r"[mgshlLNJWVKΩ]|\\Omega|(?:\\mu |μ)[a-zA-Z]"  # which may also be variables
_SHORT_UNITS = "[cmkn]m|[km]g|m[lL]|ft|in|lb|oz|hr|sq|eV|Hz|m/s|km/h"
_WORD_UNIT = rf"{_NOT_A_UNIT}(?:(?!(?:{_FUNCTIONS}|sqrt)\b)[A-Za-z][a-z]{{2,}}|(?:{_SHORT_UNITS})\b)[A-Za-z /]*{_POWER}"


def _repeating_decimal(match: re.Match[str]) -> str:
    integer_part, fixed, repeated = match.groups()
    value = Fraction(f"0{integer_part}.{fixed}0") + Fraction(
        int(repeated), (10 ** len(repeated) - 1) * 10 ** len(fixed)
    )
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _without_separators(match: re.Match[str]) -> str:
    return re.sub(r"[^\d-]", "", match[0])


_Rule = tuple[str, str | Callable[[re.Match[str]], str]]

# Each rule is a pattern and its replacement. They apply in this order.
_LAYOUT: list[_Rule] = [
    (r"(?<=\d)(?:,\\!\s*|\{,\}\s*|\\[,; ]\s*|~|')(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"\\\\|\\?\$|\\[()\[\]]|\\!", lambda match: match[0] if match[0] == r"\\" else ""),
    (r"\\\\|\\[,;: ]|~|\\q?quad(?![a-z])", lambda match: match[0] if match[0] == r"\\" else " "),
    (r"\\(?:left|right)(?![a-z])\.?|\\[bB]igg?[lr]?(?![a-z])|\\(?:displaystyle|rm|bf|[lL]arge)(?![a-z])", ""),
    (rf"\\(?:mathbf|boldsymbol|bm|mathit|underline)\s*{_GROUP}", r"\1"),
    (rf"\\(?:text)?color\{{\w+\}}\s*(?:{_GROUP})?", r"\1"),
    (r"\s+", " "),
    (r"^(?:[\s*`']|=(?! ?$))+|[\s*`.,;]+$", ""),
    (rf"^{_GROUP}$", lambda match: match[0] if "," in match[1] else match[1].strip()),  # the prompt had \boxed{{}}
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\[dt]binom", r"\\binom"),
    (r"\\leq(?:slant)?(?![a-z])|<=", r"\\le "),
    (r"\\geq(?:slant)?(?![a-z])|>=", r"\\ge "),
    (r"\\neq(?![a-z])|(?<= )!=", r"\\ne "),
    (r"\\([lg])t(?![a-z])", lambda match: "<" if match[1] == "l" else ">"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
]
_PROSE: list[_Rule] = [
    (rf"(?:, ?)?(?:{_TEXT}\{{ ?,? ?(?:and|or) ?\}}|(?<= )(?:and|or)(?= )|[或和、])", ", "),
    (rf"{_TEXT}\{{ ?(\\?%|percent|{'|'.join(_POWERS_OF_TEN)})\b[a-z ]*\}}", r" \1"),
    (rf"{_TEXT}\{{ ?\\?% ?\}}| ?\\?%| per ?cent\b", r"\\%"),
    (rf"(?<=\d) *({'|'.join(_POWERS_OF_TEN)})\b", lambda match: rf" \cdot 10^{{{_POWERS_OF_TEN[match[1]]}}}"),
    (rf"(\\(?:{_FUNCTIONS}) ?[({{]?) ?([\d.]+) ?\^ ?(?:\\circ|\{{ ?\\circ ?\}})", r"\1(\2 \\pi / 180)"),
    (rf"(?:\^ ?\\circ|\^ ?\{{ ?\\circ ?\}}|\\degree)(?: *(?:[CF]\b|{_TEXT}\{{ ?[CF]\}}))?", ""),
    (rf"(?<=\d)\^\{{?{_TEXT}\{{(?:st|nd|rd|th)\}}\}}?$|(?<=[\d}}]) *\\mu *{_TEXT}\{{ ?[A-Za-z]\}}$", ""),
    (rf"(\d:\d\d) *(?:{_TEXT}\{{)? ?([AaPp])\.? ?[Mm]\.?\}}?", lambda match: f"{match[1]}{match[2].lower()}m"),
    (rf"([\d}})%]|\\pi) *{_TEXT_UNIT}(?: *(?:/|\\cdot)? *{_TEXT_UNIT})*{_ITEM_END}", r"\1"),
    (rf"{_TEXT}\{{ ?([A-Za-z]) ?\}}", r" \1"),
    (rf"_ ?\{{ ?{_TEXT}{_GROUP} ?\}}|_{_TEXT}{_GROUP}", lambda match: f"_{{{match[1] or match[2]}}}"),
    (rf"(?:{_TEXT}|\\operatorname){_GROUP}", r" \1 "),
    (r"\s+", " "),
    (r"^ |[ .]+$", ""),
    (r",? (?:and|or) ", ", "),
    (r"(?i)^(?:the )?(?:final )?answer(?: is:?|:) ?", ""),
    (r"^[A-Z][a-z]{2}[A-Za-z ]*: (?=-?\d)", ""),  # "Total: 5"
    (r"(?i)^(?:about|approximately|exactly|\\approx|\\sim(?![a-z])) ?", ""),
    (r"(?<=\d) \( ?([A-Za-z][A-Za-z /]*[a-z]{2}) ?\)$", r" \1"),  # ASDiv's "9 (apples)"
    (rf"[, ]+\(?(?:for (?:all|any|every|some)|\\forall) {_DOMAIN}[a-z](?: ?\\in ?\\mathbb ?\S+)?\)?$", ""),
    (rf"[, ]+\(?(?:where [A-Za-z] is (?:an?|any) {_DOMAIN}|(?:where )?[kn] ?\\in ?\\mathbb ?\{{Z\}})\)?$", ""),
    (
        rf"(?<![\^_]\d)(?<=[\d}}%]) {_WORD_UNIT}{_ITEM_END}|(?<=\d)(?:[ck]m|kg|st|nd|rd|th|[\u4e00-\u9fff]+){_POWER}$",
        "",
    ),
    (r"(?i)^(?:yes|true)$", "yes"),  # a spreadsheet writes TRUE
    (r"(?i)^(?:no|false)$", "no"),
    (rf"(?i)^({'|'.join(_NUMBER_WORDS)})$", lambda match: str(_NUMBER_WORDS.index(match[1].lower()))),
]
_NOTATION: list[_Rule] = [
    (r"\b(?:np|numpy|math|sympy)\.(?=[a-z])", ""),
    (r"\*\*", "^"),
    (r"(?<=\d) x (?=\d)", r" \\cdot "),
    (r"^\d{1,3}(?:_\d{3})+$", _without_separators),
    (rf"(?<![\\A-Za-z])({_FUNCTIONS}|pi)(?![A-Za-z])", r"\\\1"),
    (r"(?i)(?<![\\a-z])inf(?:inity)?(?![a-z])", r"\\infty"),
    (r"(?:√|\\?sqrt) ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    (r"√ ?([\d.]+|[a-z])", r"\\sqrt{\1}"),
    (r"\^ ?(-\d+|\d{2,})", r"^{\1}"),
    (r"(?<!\d)(\d*)\.(\d*) ?\\overline ?\{?(\d+)\}?", _repeating_decimal),
    (r"^-?[1-9]\d{0,2}(?: \d{3})+(?![\d/])|^-?[1-9]\d{0,2}(?:\.\d{3}){2,}$", _without_separators),
    (r"^(-?0|-?\d+(?=,\d\d?\\%)),(?=\d{3}$|\d\d?\\%$)", r"\1."),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"^[\d. ]+$", lambda match: ", ".join(match[0].split())),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?<=\d)\.(?![\d.])", ""),
    (r"^\( ?([A-Za-z]|-?[\d.]+) ?\)$", r"\1"),
]
_THOUSANDS: list[_Rule] = [
    # Within brackets, "(12,102)" is a pair.
    (r"(?:^|(?<=[={ ])|(?<=-))(?<!\\\{)[1-9]\d{0,2}(?:,\d{3})+(?![\d\])]|,\d|\\\})", _without_separators),
]
_EXPONENTS: list[_Rule] = [(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]\+?(-?)0*(\d+)(?![\w.])", r"(\1 \\cdot 10^{\2\3})")]
CHOICE = re.compile(r"\(([A-J])\) ?:? ?(?![-+*/^,(.])(.+)|([A-J])[.:)] (.+)")  # a letter, and what it stands for


def spellings(text: str) -> list[str]:
    """Return the answer as plain LaTeX. Where it can be read in several ways, the likeliest comes first."""
    plain = _rewritten(_without_unicode(text), [*_LAYOUT, *_PROSE])
    if choice := CHOICE.fullmatch(plain):  # "(C) 12" gives both the letter and its value
        letter, value = [group for group in choice.groups() if group]  # of the alternative that matched
        if not re.search(r"\b[A-J]\b", value):
            return [*spellings(value), letter]
    plain = _rewritten(plain, _NOTATION)
    readings = [_rewritten(plain, [*_THOUSANDS, *_EXPONENTS])]
    if re.fullmatch(r"-?[2-9]e[-+]\d", plain):  # with Euler's number
        readings.append(plain.replace("e", " e "))
    if "$" not in text and (quantity := re.fullmatch(rf"({_QUANTITY}) (?:{_LETTER_UNITS}){_POWER}", plain)):
        readings += spellings(quantity[1])
    return readings


def has_prose(text: str) -> bool:
    """Tell whether there are words among the symbols, outside of LaTeX's commands and their text."""
    text = re.sub(
        rf"(?:{_TEXT}|\\begin|\\end|_){_GROUP}|\\[A-Za-z]+|(?<![a-z])(?:{_FUNCTIONS}|sqrt)(?![a-z])", " ", text
    )
    return bool(re.search(r"[^\W\d_A-Z]{3}|\b[A-Z][a-z]{2}|(?i:\b(?:is|of|or|so|it|to|if|no)\b)|[\u4e00-\u9fff]", text))


def _without_unicode(text: str) -> str:
    # NFKC alone would turn 2³ into 23, and 1½ into 11/2.
    text = re.sub(r"[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    return unicodedata.normalize("NFKC", text).translate(_SYMBOLS)


def _rewritten(text: str, rules: list[_Rule]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text.strip()
