"""Reads plain LaTeX as a value. Lists and equations are split here, and math-verify's parser reads the rest."""

import itertools
import re
import zlib
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
from sympy.core.function import AppliedUndef

from rlx.envs.math_grading.spelling import has_prose

# What sympy raises for a formula that has no meaning, or that is beyond it.
SYMPY_ERRORS = (ArithmeticError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError)

MATRIX, RATIO, UNION = "matrix", "ratio", "union"  # values of Items.brackets, besides real brackets

_NORMALIZATION = NormalizationConfig(basic_latex=False, malformed_operators=True, boxed="none")
# A quantity that is asked for, such as x_1, |AB|, a:b, f(n), P(X=1) or (x, y). A sum makes a true equation.
_NAME = re.compile(r"(?:[A-Za-z\\ |:/{}]|_\{[^{}]*\}|_\w)+(?:[(\[][^()\[\]+-]*[)\]])?|\([A-Za-z_\d, ]+\)")
_INEQUALITY = r"[<>]|\\(?:le|ge|ne)(?![a-z])"
# Variables to a physicist. To the parser they are constants, differentials or unknown. Other commands are passed over.
_RESERVED_LETTER = re.compile(
    r"(?P<letter>[EId]|\\(?:gamma|hbar|ell)(?![a-z]))(?:_(?P<subscript>\{[^{}]*\}|\w))?"
    r"|\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|_\{[^{}]*\}|_\w"
)
_MATRIX = re.compile(r"[(\[]? ?\\begin\{(?:[pb]?matrix\}|array\}\{[lcr| ]*\})((?:(?!\\end).)*)\\end\{\w+\} ?[)\]]?")
_MAX_SIGNS = 4  # each \pm doubles the list


class UnreadableError(Exception):
    """The text is no formula, and not plain words either."""


@dataclass(frozen=True)
class Phrase:
    """This is an answer in plain words."""

    text: str  # in lower case, without spaces or punctuation


@dataclass(frozen=True)
class Formula:
    """This is a number, an expression, an inequality or a set, as sympy holds it."""

    expression: Any  # of sympy, with decimals as exact fractions
    decimal: Decimal | None = None  # the number, if it was written as a decimal, which may have been rounded
    is_percentage: bool = False
    base: str | None = None  # of a numeral such as 52_8


@dataclass(frozen=True)
class Items:
    """This is a collection of values: a list, a set, a tuple, an interval or a matrix."""

    items: tuple["Value", ...]
    brackets: str = ""  # "()" for a tuple, "[)" for such an interval, and none for a set or a list in any order


@dataclass(frozen=True)
class Equation:
    """An equation has two or more sides, which are said to be equal."""

    sides: tuple["Value", ...]
    name: str | None  # the first side, if it only names the result, as "x" or "f(n)" does


Value = Phrase | Formula | Items | Equation


def read_value(text: str) -> Value:
    """Read plain LaTeX as a value, or raise UnreadableError."""
    if re.fullmatch(f"=|{_INEQUALITY}", text):  # the answer to "fill in <, = or >"
        return Phrase(text)
    items = [signed for item in _split(text, "[,;]") for signed in _with_each_sign(item)]
    if len(items) > 1:
        values = tuple(map(read_value, items))
        has_phrase = any(" " in item and isinstance(value, Phrase) for item, value in zip(items, values, strict=True))
        if has_phrase and not all(isinstance(value, Phrase) for value in values):
            raise UnreadableError("it mixes words and formulas")
        return Items(values)
    sides = _split(text, r"=|\\approx|\\in(?![a-z])")
    if len(sides) > 1:
        return _equation(sides)
    return _collection(text) or _phrase(text) or _formula(text)


def is_series(expression: Any) -> bool:
    """Tell whether it has variables and a sum, a product or an integral. To evaluate those can take very long."""
    return bool(expression.free_symbols and expression.has(sympy.Sum, sympy.Product, sympy.Integral))


def _split(text: str, separator: str) -> list[str]:
    """Split the text at the separators that stand outside of all brackets."""
    parts = []
    start = 0
    depth = 0
    for match in re.finditer(rf"(?P<open>[(\[{{]|\\begin)|(?P<close>[)\]}}]|\\end)|{separator}", text):
        if match["open"]:
            depth += 1
        elif match["close"]:
            depth -= 1
        elif depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def _with_each_sign(text: str) -> list[str]:
    pieces = re.split(r"\\(?:pm|mp)(?![a-z])", text)
    if text.startswith(r"\{") or not 1 < len(pieces) <= _MAX_SIGNS + 1:
        return [text]
    choices = itertools.product("+-", repeat=len(pieces) - 1)
    return ["".join(piece + sign for piece, sign in zip(pieces, (*signs, ""), strict=True)) for signs in choices]


def _equation(sides: list[str]) -> Equation:
    if not _NAME.fullmatch(sides[0]) or not re.search("[A-Za-z]", re.sub(r"\\(?:pi|infty)", "", sides[0])):
        return Equation(tuple(map(read_value, sides)), None)
    name = re.sub(r"[\s{}\\]", "", sides[0]).lower()
    try:
        first = _formula(sides[0])
    except UnreadableError:  # a name need not be a formula: "\angle ABC"
        return Equation((Phrase(name), *map(read_value, sides[1:])), name)
    return Equation((first, *map(read_value, sides[1:])), name)


def _collection(text: str) -> Value | None:
    if re.fullmatch(r"[\d. ]+(?::[\d. ]+){2,}", text):  # the parser would divide, and 1:2:3 is not 1:3:2
        return Items(tuple(read_value(part.strip()) for part in text.split(":")), RATIO)
    # The parser would take seconds over a long union or a large matrix.
    if matrix := _MATRIX.fullmatch(text):
        rows = [row.split("&") for row in matrix[1].split(r"\\") if row.strip()]
        return _matrix([[read_value(entry.strip()) for entry in row] for row in rows])
    if len(parts := _split(text, r"\\cup(?![a-z])")) > 1:
        return Items(tuple(map(read_value, parts)), UNION)
    match = re.fullmatch(r"(\\\{|[(\[])(.+?)(\\\}|[)\]])", text)
    if not match or len(_split(text, r"\\cap|\\setminus|\\backslash|\\times|[-+/]")) > 1:
        return None
    opening, inner, closing = match.groups()
    if opening == r"\{":
        variable, *condition = _split(inner, r"\||\\mid|:")
        if len(condition) == 1 and re.fullmatch(r"[a-z](?: ?\\in ?\\mathbb ?\{?R\}?)?", variable):
            return read_value(condition[0])
        value = read_value(inner.strip())
        return value if isinstance(value, Items) and not value.brackets else Items((value,))
    items = _split(inner, "[,;]")
    return Items(tuple(map(read_value, items)), opening + closing) if len(items) > 1 else None


def _matrix(rows: list[list[Value]]) -> Items:
    """A vector is the tuple of its entries, whether it is written as a row or as a column."""
    if len(rows) == 1 or all(len(row) == 1 for row in rows):
        return Items(tuple(itertools.chain(*rows)), "()")
    return Items(tuple(Items(tuple(row), "()") for row in rows), MATRIX)


def _phrase(text: str) -> Phrase | None:
    is_phrase = re.fullmatch(r"(?:[^\W\d_]|[ .'!?-])+", text) and has_prose(text)
    is_product = re.fullmatch(r"(?!yes|odd|all|red)[a-z]{3}|.*(?:^|-)\w{1,2}(?:$|-).*", text)  # "abc" or "abc-d"
    if (is_phrase and not is_product) or re.fullmatch(r"[A-E]|\d\d?:(?:\d\d[ap]m|0\d)", text):
        return Phrase(re.sub(r"[\W_]", "", text).casefold())
    return None


def _formula(text: str) -> Formula | Items:
    if text.endswith(r"\%"):
        number = _formula(text.removesuffix(r"\%").strip())
        if not isinstance(number, Formula) or not isinstance(number.expression, sympy.Expr):
            raise UnreadableError("it is a percentage of no number")
        return Formula(number.expression / 100, number.decimal and number.decimal / 100, is_percentage=True)
    if numeral := re.fullmatch(r"(\d+)_\{?(\d+)\}?", text):
        return Formula(sympy.Integer(numeral[1]), base=numeral[2])
    if re.fullmatch(r"[-+]?\d+(?:\.\d+)?", text):
        return Formula(sympy.Rational(*Decimal(text).as_integer_ratio()), Decimal(text) if "." in text else None)
    if re.search(r"(?<![\\A-Za-z{])[A-Za-z][a-z]{4,}|(?<![\\\w])(?:not|for|all|any|if|is|are|than|when|with)\b", text):
        raise UnreadableError("it mixes words and formulas")
    try:
        return _evaluated(_parsed(text), text)
    except SYMPY_ERRORS as error:
        raise UnreadableError(f"sympy cannot evaluate it: {error!r:.100}") from error


def _parsed(text: str) -> Any:
    text = re.sub(r"\^ ?\{(?: ?\\prime)+ ?\}|\^ ?\\prime|'+", _prime_as_subscript, text)
    text = re.sub(r"_\{ ?(\\[A-Za-z]+|[A-Za-z]{2,}) ?\}", lambda word: f"_{{{_as_number(word[1])}}}", text)
    if "\\int" not in text:
        text = _RESERVED_LETTER.sub(_as_ordinary_variable, text)
    letters = set(re.findall("[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", text)))
    case_matters = any(letter.swapcase() in letters for letter in letters)  # as in "R - r"
    try:
        return latex2sympy(
            text,
            is_real=True,
            normalization_config=_NORMALIZATION,
            conversion_config=ConversionConfig(lowercase_symbols=not case_matters),
        )
    except Exception as error:
        if type(error) is not Exception:  # the parser reports bad syntax with this very class
            raise
        raise UnreadableError("it is not a formula in LaTeX") from error


def _prime_as_subscript(primes: re.Match[str]) -> str:
    """The parser knows no primes, so y' becomes another variable than y."""
    return "_{" + "p" * len(re.findall(r"prime|'", primes[0])) + "}"


def _as_ordinary_variable(match: re.Match[str]) -> str:
    if match["letter"] is None:
        return match[0]
    name = match["letter"] + (match["subscript"] or "").strip("{}")
    return f" q_{{{_as_number(name)}}}"


def _as_number(name: str) -> int:
    """Return a subscript that stands for the name.

    The parser reads a subscript as a formula, which a number always is.
    """
    return zlib.crc32(name.encode())


def _evaluated(expression: Any, text: str) -> Formula | Items:
    if isinstance(expression, sympy.MatrixBase | sympy.MatrixExpr):
        rows = sympy.Matrix(expression.doit()).tolist()
        return _matrix([[_evaluated(entry, text) for entry in row] for row in rows])
    expression = sympy.sympify(expression, strict=True)
    decimals = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    expression = expression.xreplace(decimals).replace(lambda part: isinstance(part, AppliedUndef), _as_product)
    if not re.search(_INEQUALITY, text):
        expression = expression.subs(sympy.Symbol("i", real=True), sympy.I)
    if isinstance(expression, sympy.Expr | sympy.Set) and not is_series(expression):
        expression = expression.doit()
    if expression.has(sympy.nan, sympy.zoo):
        raise UnreadableError("it has no value")
    if decimals and expression.is_Rational and "\\frac" not in text and "/" not in text:
        return Formula(expression, Decimal(expression.p) / Decimal(expression.q))
    return Formula(expression)


def _as_product(call: Any) -> Any:
    """The parser takes the "n(n+1)" of a formula for a call of a function n."""
    if len(call.args) > 1 or call.name in ("f", "g") or call.args[0].is_Number:
        return call
    return sympy.Symbol(call.name.lower(), real=True) * call.args[0]
