"""Measures how `env=math` grades the references of benchmark files, and prints a table in Markdown.

    python scripts/bench/math_grading.py [--show] FILE...

Each file is loaded as `data.train` would be. A model's reply is played by a reference in \\boxed{}.
"""

import argparse
import asyncio
import contextlib
import re
from collections import Counter
from pathlib import Path
from typing import Any

from rlx import Reply, RunContext, Task
from rlx.config.sections import DataConfig
from rlx.data.loading import load_data
from rlx.envs.math import MathEnv

COLUMNS = ("Own reference", "Respelled", "Worked solution", "Next row's")
# Rewrites that keep a value, and that the grader cannot undo as text.
RESPELLINGS = (
    (r"^(-?\d+)$", lambda match: rf"\frac{{{3 * int(match[1])}}}{{3}}"),
    (r"^(-?[\d.]+)e(-?\d+)$", lambda match: rf"{match[1]} \times 10^{{{int(match[2]) - 1}}} \times 10"),
    (r"^(-?\d+)\.(\d+)$", lambda match: rf"\frac{{{int(match[1] + match[2])}}}{{{10 ** len(match[2])}}}"),
    (r"\\d?frac\{([^{}]+)\}\{([^{}]+)\}", lambda match: rf"\frac{{-({match[1]})}}{{-({match[2]})}}"),
    (r"\\sqrt\{(\d+)\}", lambda match: rf"\sqrt[4]{{{int(match[1]) ** 2}}}"),
    (r"\^\{(\d+)\}", lambda match: f"^{{{int(match[1]) + 1}-1}}"),
    (r"^(-?\d+), ?(-?\d\d?)$", r"\2, \1"),
    (r"^\((-?\d+),", lambda match: f"({int(match[1]) - 1}+1,"),
)


class FixedChat:
    """This chat stands in for the model, and always gives one reply."""

    waiting = contextlib.nullcontext

    def __init__(self, text: str) -> None:
        self._text = text

    async def complete(self, *prompt: Any) -> Reply:
        return Reply(self._text, "stop", self._text)


def reference_of(task: Task) -> str:
    """The reference without dollar signs, or the last box of a worked one. It uses none of the grader's code."""
    text = str(task.answer)
    if "\\boxed{" not in text:
        return re.sub(r"(?<!\\)\$", "", text).strip()
    text, depth = text.rpartition("\\boxed{")[2], 1
    for index, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return text[:index].strip()
    return text


def replies(task: Task, following: Task) -> dict[str, str]:
    """The reply for each column that applies to this row."""
    reference = reference_of(task)
    texts = {"Own reference": reference}
    for pattern, replacement in RESPELLINGS:
        if re.search(pattern, reference) and not re.search(r"\d ?\\frac", reference):  # that is a mixed number
            texts["Respelled"] = re.sub(pattern, replacement, reference)
            break
    if reference_of(following) != reference:
        texts["Next row's"] = reference_of(following)
    texts = {column: rf"So the result is $\boxed{{{text}}}$." for column, text in texts.items()}
    for solution in (task.row.get("solution"), task.row.get("answer")):
        if isinstance(solution, str) and re.search(r"\\boxed|\n####", solution):
            texts["Worked solution"] = solution
    return texts


async def measure(env: MathEnv, path: str, show: bool) -> Counter[tuple[str, str]]:
    loaded = load_data(DataConfig(train=path), env).train
    assert loaded is not None
    tasks = [loaded[index] for index in range(len(loaded))]
    counts: Counter[tuple[str, str]] = Counter()
    for task, following in zip(tasks, [*tasks[1:], tasks[0]], strict=True):
        for column, text in replies(task, following).items():
            try:
                outcome = "accepted" if (await env.play(task, FixedChat(text))).value else "rejected"
            except ValueError:  # the reference cannot be read
                outcome = "failed"
            counts.update([(column, "tried"), (column, outcome)])
            if show and outcome != ("rejected" if column == "Next row's" else "accepted"):
                print(f"{task.origin}: {column}, {outcome}: {text[-120:]!r} against {reference_of(task)!r}")
    return counts


def table_row(name: str, counts: Counter[tuple[str, str]]) -> str:
    cells = [f"{counts[column, 'accepted']:,} of {counts[column, 'tried']:,}" for column in COLUMNS]
    return f"| {name} | {' | '.join(cells)} | {sum(counts[column, 'failed'] for column in COLUMNS)} |"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--show", action="store_true", help="print each reply whose grade is not the expected one")
    arguments = parser.parse_args()
    env = MathEnv(workers=1)
    await env.start(RunContext(Path.cwd(), None))
    try:
        counts = {path: await measure(env, path, arguments.show) for path in arguments.files}
    finally:
        await env.close()
    print(f"| File | {' | '.join(COLUMNS)} | Failures |\n{'|---' * (len(COLUMNS) + 2)}|")
    for path, count in counts.items():
        print(table_row(path, count))
    print(table_row("All", sum(counts.values(), Counter())))


if __name__ == "__main__":
    asyncio.run(main())
