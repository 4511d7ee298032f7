"""What a policy is. Its calls are async and carry plain records, so it may live in other processes."""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, Literal, Protocol

from torch import Tensor

from rlx.models.base import Model
from rlx.records import Batch, MicroBatching, Scores, TrainingSample

# From the scores of samples to a term of the step's loss, and figures to be added up. The samples are whole episodes,
# unless the loss has a true attribute `splittable`: then the sequences of a long one may come in separate calls.
# Under `Batch.entropy` it also gets the keyword `entropy`, a tensor over the trained tokens of all the samples.
# If they have kept sets, it likewise gets `kept_logprobs`. The scores themselves are always over the whole vocabulary.
Loss = Callable[Concatenate[Sequence[Tensor], Sequence[TrainingSample], ...], tuple[Tensor, dict[str, Tensor]]]
# Which weights: those that training changes, all of them, or all as a checkpoint names and splits them.
WeightSelection = Literal["trained", "all", "checkpoint"]


class Policy(Protocol):
    """A `Policy` is a model that scores tokens and can be trained, as a trainer sees it, on any number of ranks."""

    async def score(self, batch: Batch) -> Scores:
        """Score the trained tokens, without gradients."""

    async def accumulate(self, batch: Batch, loss: Loss) -> Scores:
        """Score the trained tokens, and add the gradient of the loss to what has been accumulated."""

    async def step(self, lr: float) -> float:
        """Apply the accumulated gradient and clear it. Returns its norm before clipping."""

    async def save(self, folder: Path) -> None:
        """Begin to write all that `load` needs to go on exactly. Once this returns, training may go on."""

    async def saved(self) -> None:
        """Returns once that is written."""

    async def load(self, folder: Path) -> None:
        """Load what any number of ranks saved."""

    async def export(self, folder: Path) -> None:
        """Write the model as `from_pretrained` reads it."""


@dataclass(frozen=True)
class RankInfo:
    """This says which data-parallel part of a batch a rank works on, and what else the driver must know of it."""

    index: int
    count: int
    hidden_size: int
    shares_prefixes: bool
    micro_batching: MicroBatching  # from the config, or else what suits the model on a usual device of this kind
    can_retry: bool  # whether `discard_gradients` makes it usable again after a pass that failed halfway
    can_offload: bool


class PolicyBackend(Policy, Protocol):
    """A `PolicyBackend` is one rank of a policy.

    It is built as `Class(config.policy, model=, kind=, diffusion=, optim=, seed=, device=)`.

    `kind` is a `ModelKind`, and `diffusion` is None unless that is "masked". The model is frozen if `optim` is None.
    All ranks get each call, each with its part of the batch, which may be empty. Gradients add up over the parts. Where
    there are several ranks, torch's default process group is set up.
    """

    async def start(self) -> RankInfo: ...

    def weights(
        self, bucket_bytes: int, selection: WeightSelection, senders: Collection[int] | None = None
    ) -> AsyncIterator[dict[str, Tensor]]:
        """Yield buckets of full tensors under their Hugging Face names, in the dtype that a loaded model has them in.

        One that is larger than a bucket goes alone. Ranks that are not among the `senders` may give tensors on the
        meta device. None means all ranks.
        """

    async def discard_gradients(self) -> None:
        """Forget all that has been accumulated since the last step."""

    async def offload(self) -> int:
        """Move to host memory between two steps, and return the bytes that this frees on the device.

        `weights`, `save` and `export` work from there. Any other call brings the policy back.
        """

    async def restore(self) -> None:
        """Come back to the device."""

    def shareable_model(self) -> Model | None:
        """Return the model itself, if an engine in this process can sample from it as it is."""

    async def close(self) -> None: ...
