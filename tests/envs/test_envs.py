import asyncio
import contextlib
import itertools
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rlx import Reply, RunContext, Task
from rlx.envs.math import MathEnv
from rlx.envs.sudoku import SudokuEnv
from rlx.envs.word_problems import word_problems
from rlx.process.pool import KillablePool
from tests.support.workers import Sleeper


class Says:
    waiting = contextlib.nullcontext

    def __init__(self, reply):
        self.reply = Reply(reply, "stop", reply) if isinstance(reply, str) else reply

    async def complete(self, messages, tools=()):
        return self.reply


def cut_off(text):
    return Reply(text, "length", text)


def score(env, cases):
    """The rewards for pairs of a completion and a row."""

    async def main():
        await env.start(RunContext(Path.cwd(), None))
        try:
            tasks = [(Task("t", "env", [], row.get("answer"), row, "here"), Says(text)) for text, row in cases]
            return await asyncio.gather(*itertools.starmap(env.play, tasks))
        finally:
            await env.close()

    return asyncio.run(main())


def test_math_grades_equal_values_alike_from_any_thread():
    cases = [
        (r"so \boxed{1/2}", "0.5", 1),
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt2}", 1),
        ("First 3, and so the answer is 1,200.", "1200", 1),
        (r"\boxed{1200}", "1,200", 1),
        ("She has 45 - 3 = 42 apples.", "42", 1),
        (r"\boxed{-1250.5}", "\N{MINUS SIGN}1.2505E+03", 1),
        (r"\boxed{4}", "4.0", 1),
        (r"\boxed{18}", r"\$18", 1),
        (r"\boxed{(1, 2)}", r"After some work, $x = \boxed{(1,2)}$.", 1),
        (r"\boxed{41}", "42", 0),
        (r"42, or rather \boxed{7}", "42", 0),
        ("", "42", 0),
        (r"<think>It is \boxed{41}.</think>It is 42.", "42", 1),
        (r"[THINK]It is \boxed{42}.[/THINK]I give up.", "42", 0),
        (Reply(r"It is \boxed{42}.", "stop", "<think>\n" + r"It is \boxed{42}."), "42", 0),
        (cut_off("45 - 3 = 42"), "42", 0),
        (cut_off(r"It is \boxed{42}, since"), "42", 1),
    ]
    with ThreadPoolExecutor() as threads:
        rewards = threads.submit(score, MathEnv(workers=1), [(text, {"answer": gold}) for text, gold, _ in cases])
    assert [reward.value for reward in rewards.result()] == [expected for *_, expected in cases]
    assert rewards.result()[4].info == {"expected": "42", "extracted": "42", "value": "42"}


def test_an_answer_that_makes_sympy_spin_scores_0_and_the_next_is_graded():
    cases = [(r"\boxed{9^{9^{9^{9}}}}", {"answer": "1"}), ("1", {"answer": "1"})]
    spinning, right = score(MathEnv(workers=1, timeout=2), cases)
    assert (spinning.value, spinning.info["timed_out"], right.value) == (0, True, 1)


def test_a_reference_that_cannot_be_read_is_a_failure_and_not_a_0():
    with pytest.raises(ValueError, match=r"The reference .* cannot be compared with answers: it is not a formula"):
        score(MathEnv(workers=1), [(r"\boxed{5}", {"answer": r"5 \frac{@}"})])


@pytest.mark.system
def test_a_reference_that_makes_sympy_spin_is_a_failure_and_not_a_0():
    with pytest.raises(ValueError, match=r"takes more than env\.timeout"):
        score(MathEnv(workers=1, timeout=2), [(r"\boxed{5}", {"answer": "9^{9^{9^{9}}}"})])


@pytest.mark.system
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_an_answer_that_would_take_the_machines_memory_scores_0():
    answers = [r"\boxed{2^{2^{40}}}", r"\boxed{" + "(" * 900 + "2" + ")" * 900 + "}", r"\boxed{2^0}"]
    rewards = score(MathEnv(workers=1, timeout=120), [(answer, {"answer": "1"}) for answer in answers])
    assert [(reward.value, "timed_out" in reward.info) for reward in rewards] == [(0, False), (0, False), (1, False)]


def test_a_pool_kills_what_hangs_and_does_not_count_time_in_its_queue(tmp_path):
    async def main():
        pool = KillablePool("sleeper", Sleeper, 2, timeout=1)
        await pool.start()
        calls = [pool.call("work", seconds, tmp_path) for seconds in [600] * 3 + [0.05] * 60]
        results = await asyncio.gather(*calls, return_exceptions=True)
        await pool.close()
        return results

    results = asyncio.run(main())
    assert [type(result) for result in results[:3]] == [TimeoutError] * 3
    assert results[3:] == [True] * 60
    for pid in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid.name), 0)


def test_word_problems_are_right_and_validation_holds_unseen_sums():
    def sums(split):
        for row in word_problems(split):
            start, change = map(int, re.findall(r"\d+", row["prompt"]))
            assert int(row["answer"]) == (start + change if "more" in row["prompt"] else start - change)
            yield start, int(row["answer"])

    assert not set(sums("train")) & set(sums("validation"))


def test_a_worked_example_comes_before_each_generated_problem_unless_it_is_turned_off():
    plain = list(MathEnv(worked_example=False).generate("validation"))
    assert plain == list(word_problems("validation"))
    for problem, row in zip(plain, MathEnv().generate("validation"), strict=True):
        assert row["prompt"].endswith(f"A: 31 - 4 = 27\n\nQ: {problem['prompt']}\nA:")
        assert row["answer"] == problem["answer"]


def count_solutions(grid, size, units):
    if "0" not in grid:
        return 1
    options = {
        cell: set("123456789"[:size]) - {grid[other] for unit in units if cell in unit for other in unit}
        for cell in range(size * size)
        if grid[cell] == "0"
    }
    cell = min(options, key=lambda cell: len(options[cell]))
    return sum(count_solutions(grid[:cell] + digit + grid[cell + 1 :], size, units) for digit in options[cell])


@pytest.mark.parametrize(("size", "height", "width"), [(4, 2, 2), (6, 2, 3), (9, 3, 3)])
def test_sudoku_have_one_solution_and_it_is_the_answer(size, height, width):
    cells = list(itertools.product(range(size), repeat=2))
    kinds = (lambda r, c: r, lambda r, c: c, lambda r, c: (r // height, c // width))
    units = [
        {r * size + c for r, c in cells if kind(r, c) == key} for kind in kinds for key in {kind(*c) for c in cells}
    ]
    env = SudokuEnv(size, puzzles=20)
    train, validation = list(env.generate("train")), list(env.generate("validation"))
    assert (len(train), len(validation)) == (20, 2)
    assert not {row["answer"] for row in train} & {row["answer"] for row in validation}
    for row in train[:5]:
        assert all(len({row["answer"][cell] for cell in unit} - {"0"}) == size for unit in units)
        assert all(given in ("0", digit) for given, digit in zip(row["puzzle"], row["answer"], strict=True))
        assert row["puzzle"].count("0") == size * size // 2
        assert count_solutions(row["puzzle"], size, units) == 1


def test_sudoku_rewards_blank_cells_only():
    row = {"puzzle": "0034341221434300", "answer": "1234341221434321"}
    answers = {
        "The 4x4 grid:\n1 2 3 4\n3 4 1 2\n2 1 4 3\n4 3 2 1\nThat is all 16 cells.": (1, 1),
        "[[1,2,3,4],[3,4,1,2],[2,1,4,3],[4,3,1,1]]": (0.75, 0),
        "1 2 3 4\n3 4 1 2\n2 1 4 3\n4 3 2 1\n\n1. **Rows** hold each digit once.": (1, 1),
        "Row 1: 1 2 3 4\nRow 2: 3 4 1 2\nRow 3: 2 1 4 3\nRow 4: 4 3 2 1": (1, 1),
        r"\begin{array}{|cc|cc|} 1&2&3&4 \\ 3&4&1&2 \\ \hline 2&1&\mathbf{4}&3 \\ 4&3&2&1 \end{array}": (1, 1),
        row["puzzle"]: (0, 0),
        "1234": (0, 0),
        f"<think>{row['answer']}": (0, 0),
        f"<think>{row['answer']}</think>I give up.": (0, 0),
        f"<think>{row['puzzle']}</think>{row['answer']}": (1, 1),
        cut_off(f"Perhaps {row['answer']}, but"): (0, 0),
        cut_off(f"<answer>{row['answer']}</answer> To check"): (1, 1),
        cut_off(row["answer"]): (1, 1),
    }
    rewards = score(SudokuEnv(), [(text, row) for text in answers])
    assert [(reward.value, reward.components["solved"]) for reward in rewards] == list(answers.values())
