"""The grader of `env=math`, as plain functions. test_envs.py has it in its own process."""

import random
import time
from fractions import Fraction

import pytest

from rlx import Task
from rlx.envs.math_grading import comparison, values
from rlx.envs.math_grading.grader import MathGrader
from rlx.envs.math_grading.references import accepted_answers


@pytest.fixture(scope="module")
def grader():
    return MathGrader()


def accepted(reference, **row):
    listed = reference if isinstance(reference, list) else ()
    return accepted_answers(Task("t", "math", [], str(reference), row, "here", _references=listed))


def box(answer):
    return rf"So it is $\boxed{{{answer}}}$."


@pytest.mark.parametrize(
    "text",
    [
        "42",
        "She has 45 - 3 = 42 apples.",
        "It costs $40 and $2, which makes $42.",
        "After selling 3, 42 apples are left.",
        "So 20% of 210 = 42.",
        "We get $6 \\cdot 7 = 42$.",
        "6*7=42\n#### 42",
        "#### Step 2\nWe multiply.\n#### 3. Result\nThat gives 42.",
        "<answer>\n42\n</answer> That took 3 steps.",
        "<answer>It is \\boxed{42}, from 6 and 7.</answer>",
        "**Final Answer:** 42 apples\n\nThat took 3 steps.",
        "**Answer**\n\n\\[\n42\n\\]",
        "The answer is 42 because 6 x 7 = 42, as in step 2.",
        "The answer is 6 boxes x 7 = 42.",
        "The final answer is $42$. I hope it is correct.",
        "Answer: Jo has 40 apples. She buys 2 and has 42.",
        "6 x 7 = 42. I hope that the answer is helpful.",
        "答案是42。",
        "The answer is 42!",
        "The answer is 42 (6*7).",
        "Jo: 42",
        "It is 4.2 x 10^1 m.",
        "\\boxed{\\text{The answer is } \\color{red}{42}}",
        "\\boxed{41}. Wait, that is wrong: \\boxed{42}",
        "First $x=\\boxed{6}$. Next $y=\\boxed{7}$, and so the product is $\\boxed{42}$.",
        "\\boxed{41}\n\nFinal answer: 42",
        "\\boxed{42}\n\n**Final answer:** $\\boxed{42}$",
        "\\boxed{42}. The answer is right for all 3 cases.",
        "\\boxed{42} or \\boxed{\\frac{84}{2}}",
        "\\boxed{42}, put in \\boxed{} as asked.",
        "$\\boxed 42$",
        "\\fbox{42}",
        "#### **42**",
        "#### <42>",
        "<SOLUTION>42</SOLUTION>",
        "<answer></answer> \\boxed{42}",
        "So Jo earns **$42** in 2 days.",
        "So Jo has **42 apples** in 6 boxes.\n\nAsk me more!",
        "**Step 3:** that makes 42.",
        "**6 boxes** of 7 = 42",
        "**Answer:** Jo earns **$42**.\n\nCheck: 9 + 7 = 16",
        "The answer is **42**.\n\nThis answer is based on 6 boxes.",
        "That is 6 times 7 feet, or 42 feet.",
        "That is 6 times 7, or 42.",
        "She needs 42 folders (84/2=42).",
        "Jo's total - 42 apples.",
        "\\boxed{42}\n\nTo verify the answer: 42 / 6 = 7",
        "\\boxed{42}\n\n**Answer: (C)**",
        '\\boxed{42}\n```python\nprint(f"The answer is {x}")\n```',
        "She gains $\\boxed{2}$. Final Answer: The final answer is $42$. I hope it is correct.",
        "That is $0.42$, or $\\boxed{42}$ percent.",
        "\\boxed{\\boxed{42}}",
    ],
)
def test_the_answer_is_found(grader, text):
    assert grader.grade(text, ["42"]).correct


@pytest.mark.parametrize(
    "text",
    [
        "\\boxed{41} or \\boxed{42}",
        "\\boxed{41}\n\n\\boxed{42}",
        "$\\boxed{42}$ and $\\boxed{41}$",
        "It may be \\boxed{41}. It could also be \\boxed{42}.",
        "\\boxed{42} or 41",
        "1. \\boxed{41}\n2. \\boxed{42}",
        "Either \\boxed{41} or, if we count the two ends of the fence as posts of their own as well, \\boxed{42}",
        "It is 40 41 42",
        "40\n41\n42",
        "It is 41 or $\\boxed{42}$.",
        "\\boxed{41, 42}",
        "\\boxed{42 \\text{ or } 41}",
        "\\boxed{42 \\text{ or 41}}",
        "\\boxed{42 \\pm 1}",
        "\\boxed{40 2}",
        "\\boxed{\\boxed{41} \\boxed{42}}",
        "<answer>41</answer><answer>42</answer>",
        "<answer>42 or 41</answer>",
        "Answer: 41\nAnswer: 42",
        "The answer is 42 or 41.",
        "The answer is 42, or maybe 41.",
        "It is 40, 41 or 42.",
        "Maybe 41. Maybe 42.",
        "It is **42** or 41.",
        "It is 41, or 42.",
        "The answer is 42 apples, or 41 apples.",
        "The answer is less than 42.",
        "The answer is negative 42.",
        "So we get 2x + 42",
        "So it is sqrt(42).",
        "It is **41** or **42**.",
        "It is 41 apples or 42 apples.",
        "The answer is not 42.",
        "\\boxed{\\text{not } 42}",
        "\\boxed{42 \\text{ is wrong}}",
        "\\boxed{41=42}",
        "\\boxed{x=41=42}",
        "\\boxed{42=41}",
        "\\boxed{41=x=42}",
        "\\boxed{6 \\times 8 = 42}",
        "\\boxed{41 \\approx 42}",
        "The answer is 41=42.",
        "So 40 = 41 = 42.",
        "\\boxed{42}\n\nFinal answer: 41",
        "We have 42. \\boxed{\\frac{1}{}}",
        "We have 42. \\boxed{4",
    ],
)
def test_hedges_and_false_chains_earn_nothing(grader, text):
    assert not grader.grade(text, ["42"]).correct


@pytest.mark.parametrize(
    ("text", "correct"),
    [
        ("6 x 7 = 42", False),
        ("We get 42. Next we", False),
        ("The answer is 42", False),
        ("The answer is 42.", False),
        ("#### 42", False),
        ("<answer>42", False),
        ("\\boxed{42", False),
        ("\\boxed{42} or \\boxed{4", False),
        ("\\boxed{42}. To check this, take 7", True),
        ("<answer>42</answer> To che", True),
        ("#### 42\nTo che", True),
        ("The answer is 42. To che", True),
    ],
)
def test_a_text_that_was_cut_off_needs_a_complete_mark(grader, text, correct):
    assert grader.grade(text, ["42"], cut_off=True).correct == correct


# A reference, spellings of its value, and other values.
VALUES = [
    ("073", [r"\textbf{(73) }", r"\mathbf{073}.", "73.0", "n = 73", r"73 \text{ cm}^2", "73 apples"], ["-73", "7.3"]),
    ("1234567", [r"1,\!234,\!567", "1{,}234{,}567", r"1\,234\,567", r"\$1,234,567.00"], ["567", "1234567.1"]),
    ("1\u202f234", ["1234", "1,234"], ["234", "235"]),
    ("12\u00a0345.5", ["12345.5"], ["345.5"]),
    ("1.234.567", ["1234567"], ["1.234"]),
    ("2,5", ["2.5", "5, 2"], ["25", "5"]),
    ("(2,500)", ["(2, 500)", "-2500"], ["500"]),
    ("'1_500", ["1500", r"1500\,\Omega"], ["1"]),
    ("0,125", ["1/8"], ["125"]),
    ("100, 200", ["100,200", r"200 \text{ and } 100"], ["100200", "100"]),
    ("3000000", [r"3 \text{ million}", "3e6", r"3 \times 10^6", "3\u00d710⁶"], ["3"]),
    ("6.1e-24", [r"6.1 \times 10^{-24} \mathrm{~J}", r"61 \cdot 10^{-25}"], ["0", r"6.2 \times 10^{-24}", "6.1e-23"]),
    (r"10^{-30} \pi x", [r"\frac{\pi x}{10^{30}}"], [r"10^{-31} \pi x", "0"]),
    ("1.5E+03", ["1500"], ["1.5"]),
    ("12.5%", ["12.5", r"12.5 \%", "0.125", "1/8", r"12.5 \text{ percent}"], [r"0.125\%", r"1250\%", "125"]),
    ("40", [r"40\%", "40 percent"], ["0.4", r"4\%"]),
    ("0.4", [r"40\%", ".4", "2:5"], ["40"]),
    (r"\frac23", ["0.666667", r"0.\overline{6}", r"\dfrac{4}{6} \approx 0.67", "⅔"], ["0.67", "0.666666", "3/2"]),
    ("0.30000000000000004", ["0.3"], ["0.3001"]),
    ("1", ["one", r"\sin^2 x + \cos^2 x", r"2 \sin 30^\circ"], ["1.0000001", "0.9999999", "1 + 10^{-70}"]),
    ("2^{200}", ["4^{100}"], ["2^{200}+1"]),
    ("2 1/2", ["2.5", r"2\frac12", "2½"], ["1", "10.5"]),
    ("-3./4", ["-0.75", "\N{MINUS SIGN}3/4"], ["0.75"]),
    ("np.sqrt(2)/2", [r"\frac{1}{\sqrt2}", "√2/2", r"\cos(\pi/4)"], [r"\sqrt{2}"]),
    ("7 m", ["7", r"7 \text{ m}"], ["8"]),
    ("$7 m$", ["7m"], ["7"]),
    (r"35^\circ", ["35", "35°", r"35 \text{ degrees}"], ["145"]),
    ("31_5", ["31_{5}", "31"], ["31_6"]),
    ("3+4i", ["(2+i)^2", "4i+3"], ["3-4i"]),
    ("n(n+3)", ["n^2+3n"], ["n^2+3", "m^2+3m"]),
    ("R - r", ["-r + R"], ["r - R", "0"]),
    ("x", ["(x+1)-1"], ["|x|", "y", "2x = x"]),
    ("2t", ["t+t"], ["2"]),
    (r"\frac{E_{1}}{2} + \gamma^{2}", [r"\gamma^2 + 0.5 E_1"], [r"\gamma^2 + 0.5 E_2"]),
    ("y' + 2y = 0", [r"y^{\prime} = -2y"], ["3y = 0", "0"]),
    ("$k=4$", ["4", "k = 2^2", "4 = k"], ["j = 4", "k = 5"]),
    ("y = 3x + 1", ["3x+1", "3x - y + 1 = 0", "2y = 6x + 2"], ["y = 3x", "x = 3y + 1"]),
    ("x=1, y=5", ["y=5, x=1", "(1,5)", "(x, y) = (1, 5)"], ["x=5, y=1", "(5,1)", "5, 1"]),
    ("(3,8)", [r"\left( 3, \frac{16}{2} \right)", "3 < x < 8", "x=3, y=8"], ["(8,3)", "[3,8]", "8,3", r"3 \le x < 8"]),
    ("(14,105)", ["(14, 105)"], ["14105"]),
    ("$-3$, $4$.", ["4, -3", r"\{-3, 4\}", r"x = 4 \text{ or } x = -3", "x_1=4, x_2=-3"], ["4", "(-3,4)", "-3,4,5"]),
    (r"2 \pm \sqrt{3}", [r"2-\sqrt3, 2+\sqrt3"], [r"2+\sqrt{3}"]),
    ("(1,2),(4,3)", ["(4,3), (1,2)"], ["(2,1),(4,3)", "(1,2)"]),
    (r"$(-\infty,1) \cup [4,\infty)$.", [r"x<1 \text{ or } x \geq 4", r"[4,\infty) \cup (-\infty,1)."], ["x<1"]),
    (r"k \geqslant 3", [r"3 \le k", r"[3, \infty)"], ["k > 3", "3"]),
    (r"\{x \mid 0 < x \le 2\}", ["(0,2]", r"x \in (0, 2]"], ["(0,2)"]),
    (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", [r"\begin{bmatrix} 0.5 \\ 3 \end{bmatrix}", "(0.5, 3)"], ["(3, 0.5)"]),
    ("f(x) = 3x", [r"f(x) = 3x \text{ for all } x \in \mathbb{R}"], ["f(x) = x"]),
    ("About 4.5 miles per hour", ["4.5", r"\approx 4.50"], ["4"]),
    ("1:2:3", ["1 : 2 : 3"], ["1:3:2"]),
    (r"\text{Maria}", ["maria", r"\textbf{Maria}."], ["Amira"]),
    (r"\text{(D)}", ["D", "(D)", r"\textbf{(D) } 15"], ["B", "(B) or (D)", "(D) (B)"]),
    ("We add them.\nSo there are $\\boxed{9}$ ways, of 12.", ["9"], ["12"]),
    ("She has 4 + 5 = 9 apples.", ["9"], ["4"]),
    ("9 (apples)", ["9", r"9 \text{ (apples)}", "{9}", r"\Large 9", r"\text{Total: } 9"], ["8", "9 (or 8)", "{9, 8}"]),
    ("TRUE", ["true", r"\text{True}", "YES"], ["FALSE", "1"]),
    (">", [">", r"\gt"], ["<", "=", r"\geq"]),
    ("=", ["="], ["<"]),
    ("10:00", ["10:00"], ["11:00", "10"]),
    ("2.75", ["2,75"], ["2, 75", "275"]),
    ("$|AB|=4$", ["4", "|AB| = 4"], ["5"]),
    (r"\frac{a}{b}=\frac{2}{3}", ["2/3"], ["3/2"]),
    ("x(x+1)=0", ["x^2+x=0"], ["0"]),
    (r"\frac16", [r"P(X=1)=\frac16", r"\mathbb{E}[X] = 1/6", r"1/6 \text{ or } 0.17"], [r"1/6 \text{ or } 0.2"]),
    ("3", ["3"], [r"\begin{pmatrix}1&2\\3&4\end{pmatrix}^{-1}=1", r"\left|\begin{matrix}1&2\end{matrix}\right|=1"]),
    (["12", "a dozen"], ["12", r"\text{a dozen}"], ["13"]),
    (["0.52", "0.5"], ["0.52", "1/2"], ["0.51"]),
]


@pytest.mark.parametrize(("reference", "right", "wrong"), VALUES, ids=[str(case[0]) for case in VALUES])
def test_spellings_of_the_reference_are_right_and_other_values_wrong(grader, reference, right, wrong):
    verdicts = {answer: grader.grade(box(answer), accepted(reference)) for answer in right + wrong}
    assert [answer for answer, verdict in verdicts.items() if verdict.correct] == right
    assert not any(verdict.unreadable_reference for verdict in verdicts.values())
    (vote,) = {verdicts[answer].value for answer in right}
    assert vote not in {verdicts[answer].value for answer in wrong}


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The answer is C because 3 > 2.", "C"),
        ("The right option is (C).", "C"),
        ("The right option is **C**.", "C"),
        ("The answer is (G) 12 apples.", "G"),
        ("C. 12", "C"),
        ("Yes, since 3 > 2.", "yes"),
    ],
)
def test_an_answer_in_words_is_found_before_its_reasons(grader, text, answer):
    assert grader.grade(text, [answer]).correct
    assert not grader.grade(text, ["no", "B"]).correct


@pytest.mark.parametrize("unit", ["*", ".", " and", "\\text{a} ", "Answer: Jo has some apples. "])
def test_a_reply_that_repeats_itself_is_graded_in_linear_time(grader, unit):
    loop = unit * (100_000 // len(unit))
    started = time.process_time()
    assert grader.grade(f"{box(42)} {loop}", ["42"], cut_off=True).correct
    assert not grader.grade(box(f"1{loop} z"), ["42"]).correct
    assert time.process_time() - started < 5  # quadratic time takes minutes


def test_numbers_of_any_size_compare_as_fractions_do(grader):
    rng = random.Random(0)
    for _ in range(20):
        power = rng.randint(-40, 40)
        first, second = [(rng.choice([25, 250, 251]), power + rng.randint(0, 1)) for _ in range(2)]
        equal = first[0] * Fraction(10) ** first[1] == second[0] * Fraction(10) ** second[1]
        assert grader.grade(box(r"{} \times 10^{{{}}}".format(*second)), ["{}e{}".format(*first)]).correct == equal


def test_wrong_answers_of_one_value_cast_one_vote(grader):
    groups = [
        ["0.75", "3/4", r"\frac{6}{8}", r"x=\frac34", r"75\%", r"3/4 \text{ or } 0.75"],
        ["0.7500001"],
        [r"\sqrt{8}", r"2\sqrt2", r"\frac{4}{\sqrt{2}}"],
        ["(a+1)^2", "a^2+2a+1"],
        ["(b+1)^2"],
        ["1, 2", "2, 1.0"],
        ["(1, 2)", "1 < x < 2"],
        ["(2, 1)"],
        [r"\text{No solution}", "no solution"],
    ]
    votes = [{grader.grade(box(answer), ["99"]).value for answer in group} for group in groups]
    assert [len(vote) for vote in votes] == [1] * len(groups)
    assert len(set.union(*votes) - {None}) == len(groups)
    assert grader.grade("I do not know.", ["99"]).value is None


@pytest.mark.parametrize(
    ("reference", "groups"),
    [
        ("x + y - 9 = 0", [["x - y + 1 = 0", "2y - 2x = 2", "y = x + 1"], ["2x + y + 1 = 0"], ["0"]]),
        ("(9, 9)", [["x=1, y=2", "y=2, x=1", "(1, 2)"], ["x=2, y=1"]]),
    ],
)
def test_wrong_equations_vote_by_more_than_their_right_sides(grader, reference, groups):
    votes = [{grader.grade(box(answer), [reference]).value for answer in group} for group in groups]
    assert [len(vote) for vote in votes] == [1] * len(groups)
    assert len(set.union(*votes)) == len(groups)


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("(12)", "may be negative"),
        ("($1,200.50)", "may be negative"),
        ("12.5-", "ends in a minus sign"),
        ("12.345,67", "decimal comma"),
        ("12 345,67", "decimal comma"),
        ("3-Apr", "a date"),
        ("1.23457E+11", "lost digits"),
        ("#DIV/0!", "missing value"),
        ("?", "holds no number"),
        ("It is \\boxed{\\frac{1}{2}", "not closed"),
        ("We go on and on. " * 20, "no result marked"),
        pytest.param("1+" * 1000 + "1", "over 2000 characters", id="long"),
        (["2", "3"], "alternatives or the parts"),
        (["x=1/2", "x=4"], "alternatives or the parts"),
        ('{"target": 24, "numbers": [3, 8]}', "is an object"),
    ],
)
def test_an_ambiguous_reference_is_refused_with_its_cause(reference, cause):
    with pytest.raises(ValueError, match=cause):
        accepted(reference)


def test_the_layout_of_a_row_says_what_its_list_means(grader):
    def right(**row):
        answers = ["2", "3", "3, 2"]
        return [answer for answer in answers if grader.grade(box(answer), accepted(["2", "3"], **row)).correct]

    assert right(reward_model={}) == ["2", "3"]
    assert right(is_multiple_answer=True) == ["3, 2"]


@pytest.mark.parametrize("error", [MemoryError, RecursionError])
def test_an_answer_that_exhausts_the_grader_is_wrong(grader, monkeypatch, error):
    def exhaust(*arguments):
        raise error

    monkeypatch.setattr(comparison, "same", exhaust)
    verdict = grader.grade(box("2+2"), ["4"])
    assert (verdict.correct, verdict.unreadable_reference) == (False, None)


def test_a_fault_of_the_parser_is_no_wrong_answer(grader, monkeypatch):
    def broken(*arguments, **options):
        raise ImportError("no ANTLR")

    monkeypatch.setattr(values, "latex2sympy", broken)
    with pytest.raises(ImportError):
        grader.grade(box("1+1+2"), ["4"])
