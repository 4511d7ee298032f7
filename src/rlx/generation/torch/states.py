"""The recurrent states of a hybrid model's running completions."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rlx.models.recurrent.operations import Convolution, Scan


@dataclass(frozen=True)
class Snapshot:
    """A `Snapshot` is the state of all recurrent layers after so many tokens of one sequence."""

    length: int
    states: list[Tensor]  # one for each convolution and each scan, in the order of a pass


class RecurrentStep:
    """This is the `Recurrence` for one new token of each completion. It moves their states on in place."""

    def __init__(self, states: Sequence[Tensor]) -> None:
        self._states = iter(states)

    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        return convolution.step(inputs, next(self._states)[: len(inputs)])

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        return scan.step(inputs, next(self._states)[: len(inputs[0])])
