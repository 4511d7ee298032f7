"""Decides whether two values are the same answer."""

import itertools
import random
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TypeGuard

import math_verify
import sympy
from sympy.logic.boolalg import Boolean

from rlx.envs.math_grading.values import SYMPY_ERRORS, UNION, Equation, Formula, Items, Phrase, Value, is_series

_DIGITS = 50  # to which formulas are evaluated
_ROUNDED_DIGITS = 6  # a decimal with this many significant digits stands for any number that rounds to it
_FLOAT_DIGITS = 14  # beyond these, a decimal may hold a float's noise


def same(reference: Value, answer: Value) -> bool:
    """Tell whether the answer matches the reference.

    This is not symmetric: "x + y = 5" answers a question about 5, but "5" does not give that equation.
    """
    if isinstance(answer, Equation) and not _holds(answer):
        return False
    reference = _without_repeats(reference)
    answer = _without_repeats(answer)
    if isinstance(reference, Equation) and isinstance(answer, Equation) and _same_equations(reference, answer):
        return True
    if isinstance(reference, Equation) and (results := _results(reference)):
        if isinstance(answer, Equation) and reference.name and answer.name not in (None, reference.name):
            return False
        states_result = reference.name or _is_constant(reference.sides[0])
        return bool(states_result) and any(same(result, answer) for result in results)
    if isinstance(answer, Equation):
        return any(same(reference, result) for result in _results(answer))
    if _is_set(reference) or _is_set(answer):
        return _same_sets(reference, answer)
    if isinstance(reference, Items) and isinstance(answer, Items):
        return _same_items(reference, answer)
    if isinstance(reference, Formula) and isinstance(answer, Formula):
        return _same_formulas(reference, answer)
    return vote(reference) == vote(answer)


def asks_for_equation(reference: Value) -> bool:
    """Tell whether it is like "x + y = 5", where the 5 alone is no answer."""
    return isinstance(reference, Equation) and not reference.name and not _is_constant(reference.sides[0])


def equation_vote(value: Value) -> str:
    """This is like `vote`, but "x + y = 0" and "x - y = 0" differ, and the multiples of an equation do not."""
    if not isinstance(value, Equation):
        return vote(value)
    left = value.sides[0]
    right = value.sides[-1]
    if _is_expression(left) and _is_expression(right):
        first, second = (_sampled(left.expression - right.expression, seed) for seed in (0, 1))
        if first and second:
            return f"equation {(first / second).evalf(12)}"
    return vote(value)


def vote(value: Value) -> str:
    """Return a text that is equal for all spellings of one value, for majority voting."""
    value = _without_repeats(value)
    if isinstance(value, Phrase):
        return value.text
    if isinstance(value, Equation):
        results = _results(value) if _holds(value) else []
        if results and (value.name or _is_constant(results[0])):
            return vote(results[0])
        return " = ".join(map(vote, value.sides))
    if _is_set(value) and (members := _as_set(value)) is not None:
        if not isinstance(members, sympy.Interval):
            return str(members)
        brackets = ("(" if members.left_open else "[") + (")" if members.right_open else "]")
        value = Items((Formula(members.start), Formula(members.end)), brackets)
    if isinstance(value, Items):
        if _order(value) == "named":  # "y=2, x=1" is the pair (1, 2)
            value = Items(tuple(sorted(value.items, key=lambda item: getattr(item, "name", ""))), "()")
        votes = [vote(item) for item in value.items]
        if not value.brackets:
            return ", ".join(sorted(votes))
        return f"{value.brackets} of {', '.join(votes)};"
    expression = value.expression
    if expression.is_Symbol or (expression.is_Rational and max(abs(expression.p), expression.q) < 10**1000):
        return str(expression)
    if (number := _sampled(expression, 0)) is None:
        return str(expression)
    return " ".join([str(number.evalf(12)), *sorted(map(str, expression.free_symbols))])


def _without_repeats(value: Value) -> Value:
    """A list such as "1/2 or 0.5" gives one answer, and so does "1/3 or 0.33"."""
    if not isinstance(value, Items) or value.brackets:
        return value
    first, *others = value.items
    is_exact = isinstance(first, Formula) and first.decimal is None
    if all(same(first, other) or (is_exact and _rounds_to(first, other, 2)) for other in others):
        return _without_repeats(first)
    return value


def _is_constant(value: Value) -> bool:
    if isinstance(value, Items):
        return all(map(_is_constant, value.items))
    return isinstance(value, Formula) and not value.expression.free_symbols


def _holds(equation: Equation) -> bool:
    """Tell whether all the sides that are numbers agree, to as many places as they are written with."""
    constants = [side for side in equation.sides[1 if equation.name else 0 :] if _is_constant(side)]
    return all(same(a, b) or _rounds_to(a, b, 1) for a, b in itertools.pairwise(constants))


def _results(equation: Equation) -> list[Value]:
    r"""Return what the equation arrives at.

    "x = 1/3 \approx 0.33" gives both numbers, and "2x = x + 1" gives nothing.
    """
    sides = equation.sides[1:] if equation.name else equation.sides
    last = sides[-1]
    if _is_constant(last):
        exact = [side for side in sides[:-1] if _is_constant(side) and getattr(side, "decimal", None) is None]
        return [*exact[-1:], last]
    if isinstance(last, Formula):
        if len(sides) == 2 and last.expression.is_Symbol and _is_constant(sides[0]):  # "17 = x"
            return [sides[0]]
        for side in sides[:-1]:
            shares_variables = isinstance(side, Formula) and side.expression.free_symbols & last.expression.free_symbols
            if shares_variables and not same(side, last):
                return []
    return [last]


def _same_equations(reference: Equation, answer: Equation) -> bool:
    """Tell whether one is a multiple of the other, once all terms stand on one side."""
    sides = [reference.sides[0], reference.sides[-1], answer.sides[0], answer.sides[-1]]
    terms = [side.expression for side in sides if _is_expression(side)]
    if len(terms) < len(sides):
        return False
    differences = [terms[0] - terms[1], terms[2] - terms[3]]
    if not differences[0].free_symbols:
        return False
    ratio = differences[0] / differences[1]
    first = _sampled(ratio, 0)
    second = _sampled(ratio, 1)
    if first is not None and second is not None and not _close(first, second):
        return False
    ratio = sympy.simplify(ratio)
    return bool(ratio.is_number and ratio.is_finite and ratio != 0)


def _same_items(reference: Items, answer: Items) -> bool:
    if len(reference.items) != len(answer.items):
        return False
    kinds = [_order(reference), _order(answer)]
    if kinds in (["any", "any"], ["any", "named"], ["named", "named"]):
        return _same_in_any_order(reference.items, answer.items)
    if kinds[0] != kinds[1]:
        # Brackets may be left out of a tuple, but "(1, 2)" may be an interval where the list "1, 2" is asked for.
        is_pair_for_list = kinds == ["any", "()"] and len(answer.items) == 2
        if is_pair_for_list or not set(kinds) <= {"any", "named", "()"}:
            return False
    return all(itertools.starmap(same, zip(reference.items, answer.items, strict=True)))


def _order(items: Items) -> str:
    """Return how the items are told apart: by their brackets, by their names as in "x=1, y=2", or not at all."""
    if items.brackets:
        return "()" if items.brackets == "[]" and len(items.items) > 2 else items.brackets
    names = {item.name.partition("_")[0] for item in items.items if isinstance(item, Equation) and item.name}
    return "named" if len(names) == len(items.items) else "any"


def _same_in_any_order(references: Sequence[Value], answers: Sequence[Value]) -> bool:
    unmatched = list(answers)
    for reference in references:
        index = next((index for index, answer in enumerate(unmatched) if same(reference, answer)), None)
        if index is None:
            return False
        del unmatched[index]
    return True


def _is_expression(value: Value) -> TypeGuard[Formula]:
    return isinstance(value, Formula) and isinstance(value.expression, sympy.Expr)


def _is_set(value: Value) -> bool:
    """Tell whether it is an inequality, a list of them, or a set that is more than one interval or list."""
    if isinstance(value, Items):
        return value.brackets == UNION or (not value.brackets and all(map(_is_set, value.items)))
    return isinstance(value, Formula) and not _is_expression(value)


def _as_set(value: Value) -> Any:
    """Return the numbers that an interval, a list or an inequality in one variable stands for. Otherwise None."""
    try:
        if isinstance(value, Formula):
            expression = value.expression
            if isinstance(expression, sympy.Set):
                return expression
            is_inequality = isinstance(expression, Boolean) and not _is_expression(value)
            return expression.as_set() if is_inequality and len(expression.free_symbols) == 1 else None
        if not isinstance(value, Items):
            return None
        if value.brackets == UNION:
            parts = [_as_set(item) for item in value.items]
            return None if any(part is None for part in parts) else sympy.Union(*parts)
        if all(map(_is_expression, value.items)):
            numbers = [item.expression for item in value.items if isinstance(item, Formula)]
            if len(numbers) == 2 and value.brackets in ("()", "(]", "[)", "[]"):
                return sympy.Interval(*numbers, value.brackets[0] == "(", value.brackets[1] == ")") or None
            return None if value.brackets else sympy.FiniteSet(*numbers)
        parts = [_as_set(item) for item in value.items]
        variables = {name for item in value.items if isinstance(item, Formula) for name in item.expression.free_symbols}
        if value.brackets or len(variables) > 1 or any(part is None for part in parts):
            return None
        # Both "and" and "or" have become commas. Conditions that exclude each other were joined by "or".
        common = sympy.Intersection(*parts)
        return sympy.Union(*parts) if common.is_empty else common
    except SYMPY_ERRORS:
        return None


def _same_sets(reference: Value, answer: Value) -> bool:
    expected = _as_set(reference)
    found = _as_set(answer)
    if expected is not None and found is not None:
        return _verified(expected, found)
    if isinstance(reference, Items) and isinstance(answer, Items):
        return _same_items(reference, answer)
    if isinstance(reference, Formula) and isinstance(answer, Formula) and _is_set(reference) and _is_set(answer):
        return _verified(reference.expression, answer.expression)
    return False


def _same_formulas(reference: Formula, answer: Formula) -> bool:
    if reference.base and answer.base and reference.base != answer.base:
        return False
    if _rounds_to(reference, answer, _ROUNDED_DIGITS) or _rounds_to(answer, reference, _ROUNDED_DIGITS):
        return True
    expected = reference.expression
    found = answer.expression
    # 25% answers both "what share?" and "how many percent?".
    if reference.is_percentage and not answer.is_percentage and _same_expressions(expected * 100, found):
        return True
    if answer.is_percentage and not reference.is_percentage and _same_expressions(expected, found * 100):
        return True
    return _same_expressions(expected, found)


def _same_expressions(expected: Any, found: Any) -> bool:
    """math-verify takes all tiny numbers for equal, and is slow to tell formulas apart. So values are tried first."""
    if expected == found or (expected.is_Rational and found.is_Rational):
        return bool(expected == found)
    first = _sampled(expected, 0)
    second = _sampled(found, 0)
    if first is not None and second is not None:
        if not _close(first, second):
            return False
        if expected.is_number and found.is_number and abs(first) < 10**20:  # more digits would hide a difference
            return True
    # As differences, since math-verify compares a lone variable by its name, and never simplifies the other side.
    try:
        return _verified(expected - found + sympy.pi, sympy.pi) or sympy.simplify(expected - found) == 0
    except SYMPY_ERRORS:  # such as a matrix less a number
        return False


def _rounds_to(exact: Value, rounded: Value, least_digits: int) -> bool:
    if not isinstance(exact, Formula) or not isinstance(rounded, Formula) or not _is_constant(exact):
        return False
    if rounded.decimal is None or (number := _sampled(exact.expression, 0)) is None:
        return False
    digits = len(rounded.decimal.as_tuple().digits)
    if digits < least_digits or rounded.decimal == rounded.decimal.to_integral_value():
        return False
    last_digit_value = Decimal(10) ** (rounded.decimal.adjusted() + 1 - min(digits, _FLOAT_DIGITS))
    return bool(abs(number - rounded.expression) <= sympy.Rational(str(last_digit_value)) / 2)


def _sampled(expression: Any, seed: int) -> Any:
    """Return the value where each variable has a number that its name and the seed decide, or None if it has none."""
    if not isinstance(expression, sympy.Expr) or is_series(expression):
        return None
    point = {
        name: sympy.Float(random.Random(f"{name}{seed}").uniform(1, 3), _DIGITS) for name in expression.free_symbols
    }
    try:
        number = expression.subs(point).evalf(_DIGITS)
        return number if all(part.is_Number and part.is_finite for part in number.as_real_imag()) else None
    except SYMPY_ERRORS:
        return None


def _close(first: Any, second: Any) -> bool:
    is_noise = first * second == 0 and abs(first - second) < sympy.Float(10) ** (-2 * _DIGITS)  # of terms that cancel
    return bool(is_noise or abs(first - second) <= abs(first) * sympy.Float(10) ** (10 - _DIGITS))


def _verified(expected: Any, found: Any) -> bool:
    try:
        return bool(math_verify.verify(expected, found, timeout_seconds=None, raise_on_error=True))
    except SYMPY_ERRORS:
        return False
