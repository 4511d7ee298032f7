"""Generates sudoku that have exactly one solution."""

import functools
import operator
import random
from collections.abc import Iterator

from rlx.seeds import derive_seed

BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}  # height and width
MAX_BLANKS = {4: 11, 6: 25, 9: 54}  # beyond these, removing digits at random seldom gets there


def puzzles(size: int, blanks: int, count: int, split: str) -> Iterator[tuple[str, str]]:
    """Yield pairs of puzzle and solution, as digits. A solution belongs to one split, so that none can be memorised."""
    rng = random.Random(derive_seed("sudoku", size, split))
    while count:
        solution = _solution(size, rng)
        is_for_validation = derive_seed(*solution) % 8 == 0
        if is_for_validation != (split == "validation"):
            continue
        if puzzle := _remove_digits(solution, size, blanks, rng):
            count -= 1
            yield "".join(map(str, puzzle)), "".join(map(str, solution))


def _solution(size: int, rng: random.Random) -> list[int]:
    grid = [0] * size**2
    _fill(grid, size, rng)
    return grid


def _remove_digits(solution: list[int], size: int, blanks: int, rng: random.Random) -> list[int] | None:
    grid = solution.copy()
    for cell in rng.sample(range(len(grid)), len(grid)):
        grid[cell] = 0
        taken = {grid[peer] for peer in _peers(size)[cell]}
        others = (digit for digit in range(1, size + 1) if digit not in taken and digit != solution[cell])
        if any(_fill([*grid[:cell], digit, *grid[cell + 1 :]], size, rng) for digit in others):
            grid[cell] = solution[cell]
        elif grid.count(0) == blanks:
            return grid
    return None


def _fill(grid: list[int], size: int, rng: random.Random) -> bool:
    """Complete the grid in place, if that can be done, always at the cell with the fewest candidates."""
    peers = _peers(size)
    digits = set(range(1, size + 1))
    free = {
        cell: digits.difference([grid[peer] for peer in peers[cell]]) for cell, digit in enumerate(grid) if not digit
    }

    def search() -> bool:
        if not free:
            return True
        cell = min(free, key=lambda cell: len(free[cell]))
        candidates = free.pop(cell)
        for digit in rng.sample(sorted(candidates), len(candidates)) if len(candidates) > 1 else candidates:
            affected = [free[peer] for peer in peers[cell] if digit in free.get(peer, ())]
            for options in affected:
                options.remove(digit)
            if search():
                grid[cell] = digit
                return True
            for options in affected:
                options.add(digit)
        free[cell] = candidates
        return False

    return search()


@functools.cache
def _peers(size: int) -> list[list[int]]:
    """Return, for each cell, the others in its row, its column and its box."""
    height, width = BOXES[size]
    units = [(cell // size, cell % size, (cell // size // height, cell % size // width)) for cell in range(size**2)]
    return [
        [other for other, theirs in enumerate(units) if theirs != ours and any(map(operator.eq, ours, theirs))]
        for ours in units
    ]
