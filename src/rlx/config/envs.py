"""The `env` group. An option's keys are the keyword arguments of its class."""

from dataclasses import dataclass

from omegaconf import MISSING

from rlx.config.fields import Component, key


@dataclass
class MathConfig(Component):
    _target_: str = "rlx.envs.math.MathEnv"

    workers: int = key(2, "processes that compare answers", ge=1)
    timeout: float = key(5.0, "seconds for one comparison, after which the answer scores 0", gt=0)


@dataclass
class SudokuConfig(Component):
    _target_: str = "rlx.envs.sudoku.SudokuEnv"

    size: int = key(4, "side of the grid: 4, 6 or 9")
    blanks: int | None = key(None, "empty cells in a generated puzzle; null is half of them", ge=1)
    puzzles: int = key(1000, "puzzles generated for training; a tenth as many are for validation", ge=1)


@dataclass
class FunctionConfig(Component):
    _target_: str = "rlx.envs.function.FunctionEnv"

    reward: str = key(MISSING, "dotted path of f(completion: str, row: dict) -> float, plain or async")
    workers: int = key(8, "calls in progress at once; 1 suits a function that is not thread-safe", ge=1)
