"""`env=sudoku`: the reward is the share of blank cells that the answer fills rightly."""

import re
from collections.abc import Iterator

from rlx.chat.reasoning import final_answer
from rlx.envs.base import Env
from rlx.envs.sudoku_puzzles import BOXES, MAX_BLANKS, puzzles
from rlx.errors import UserError
from rlx.records import Reward, Row, Task
from rlx.rollout.chat import Chat

_PROMPT = (
    "Solve this {size}x{size} sudoku. Replace each 0 so that every row, every column and every {height}x{width} box "
    "holds each digit from 1 to {size} once.\n\n{grid}\n\nEnd your answer with the full grid, a row on each line."
)

# What stands in or after a grid and is no cell: LaTeX's commands, "Row 1:", and the number of an item in a list.
_NOT_CELLS = re.compile(
    r"\\begin\{\w+\}(?:\{[lcr| ]*\})?|\\[a-z]+|\brow \d\W{0,2}:|^[ *#]*\d[.)][ *]+(?=[a-z])",
    re.IGNORECASE | re.MULTILINE,
)


class SudokuEnv(Env):
    """In this environment, the model solves a generated sudoku in one answer."""

    generates_by_default = True
    _reads_final_answer = True
    _takes_notes_in_check = False

    def __init__(self, size: int = 4, blanks: int | None = None, puzzles: int = 1000) -> None:
        if size not in BOXES:
            raise UserError(f"env.size={size} is not a sudoku. Choose 4, 6 or 9.")
        self._size = size
        self._blanks = blanks or size * size // 2
        self._count = puzzles
        if self._blanks > MAX_BLANKS[size]:
            raise UserError(f"env.blanks={blanks} is too many for one solution. Set at most {MAX_BLANKS[size]}.")

    async def play(self, task: Task, chat: Chat) -> Reward:
        reply = await chat.complete(task.messages, task.tools)
        puzzle = _digits(task.row["puzzle"])
        solution = _digits(task.answer)
        grid = _answered_grid(final_answer(reply.content), self._size, reply.finish_reason == "length")
        blanks = [cell for cell, digit in enumerate(puzzle) if digit == "0"]
        right = sum(grid[cell] == solution[cell] for cell in blanks) if grid else 0
        info = {"expected": solution, "extracted": grid, "value": grid}
        return Reward(right / len(blanks), {"solved": float(grid == solution)}, info)

    def check(self, task: Task) -> None:
        puzzle = _digits(task.row.get("puzzle"))
        cells = self._size**2
        if len(puzzle) != cells or "0" not in puzzle or len(_digits(task.answer)) != cells:
            raise ValueError(
                f"env=sudoku needs a 'puzzle' with 0 for blanks and an answer, each as text of {cells} digits. "
                "Check env.size, or set data.train=generated."
            )

    def generate(self, split: str) -> Iterator[Row]:
        size = self._size
        (height, width) = BOXES[self._size]
        count = self._count if split == "train" else max(1, self._count // 10)
        for puzzle, solution in puzzles(size, self._blanks, count, split):
            grid = "\n".join(" ".join(puzzle[start : start + size]) for start in range(0, size * size, size))
            prompt = _PROMPT.format(size=size, height=height, width=width, grid=grid)
            yield {"prompt": prompt, "puzzle": puzzle, "answer": solution}


def _digits(text: object) -> str:
    return re.sub(r"[^0-9]", "", str(text))


def _answered_grid(text: str, size: int, cut_off: bool) -> str | None:
    """A grid in a text that was cut off may be a draft, so it counts only in tags or where it is all of the text."""
    if tagged := re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL):
        return _last_grid(tagged[-1], size)
    is_only_a_grid = len(_digits(text)) == size * size and not re.search(r"[^\W\d_]", text)
    return _last_grid(text, size) if is_only_a_grid or not cut_off else None


def _last_grid(text: str, size: int) -> str | None:
    """Find the last run of digits and punctuation that is long enough. A word ends a run, so "4x4" stays out."""
    runs = [_digits(run) for run in re.split(r"[^\W\d_]+", _NOT_CELLS.sub(" ", text))]
    return next((digits[-size * size :] for digits in reversed(runs) if len(digits) >= size * size), None)
