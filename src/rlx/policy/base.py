"""What a policy is. Its calls are async and carry plain records, so it may live in other processes."""

from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from rlx.models.causal_lm import CausalLM
from rlx.records import Batch, Sample, Scores

# From the scores of whole samples to a term of the step's loss, and figures to be added up.
Loss = Callable[[Sequence[Tensor], Sequence[Sample]], tuple[Tensor, dict[str, Tensor]]]


class Policy(Protocol):
    """Built as `Class(config.policy, model=, optim=, seed=, device=)`. With `optim=None` it is frozen."""

    async def start(self) -> None: ...

    async def score(self, batch: Batch) -> Scores:
        """Score the trained tokens, without gradients."""

    async def accumulate(self, batch: Batch, loss: Loss) -> Scores:
        """Score the trained tokens, and add the gradient of the loss to what has been accumulated."""

    async def step(self, lr: float) -> float:
        """Apply the accumulated gradient and clear it. Returns its norm before clipping."""

    def weights(self) -> AsyncIterator[dict[str, Tensor]]:
        """The weights that training changes, under their Hugging Face names, in buckets of bounded size."""

    def shareable_model(self) -> CausalLM | None:
        """The model itself, if an engine in this process can sample from it as it is."""

    async def save(self, folder: Path) -> None:
        """Write all that `load` needs to go on exactly."""

    async def load(self, folder: Path) -> None: ...

    async def export(self, folder: Path) -> None:
        """Write the model as `from_pretrained` reads it."""

    async def close(self) -> None: ...
