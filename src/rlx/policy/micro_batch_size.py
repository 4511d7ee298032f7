"""A run's micro-batches: chosen at the start, saved with each checkpoint, and shrunk when memory runs out."""

import logging
from dataclasses import asdict, replace
from typing import Any

from rlx.config.layout import Layout
from rlx.config.memory.choices import MicroBatch
from rlx.config.memory.estimate import longest_sample, models_on_ranks
from rlx.config.policies import PolicyConfig
from rlx.config.schema import Config
from rlx.errors import DeviceMemoryError, UserError
from rlx.models.download import hub_id
from rlx.records import MicroBatching

log = logging.getLogger(__name__)

LESS_STATE = (
    "more training GPUs (policy.workers, cluster.nodes); policy.cpu_offload=true or model.lora.rank=16 under "
    "policy=fsdp; a larger policy.tensor_parallel or pipeline_parallel under policy=megatron; a smaller model"
)
_LARGEST_EXCESS = 2  # on a GPU, how many times its usual size a micro-batch may have to keep a shared prefix whole
_DECIDING_KEYS = (
    *("name", "micro_batch_tokens", "activation_checkpointing", "share_prefixes", "cpu_offload", "shard_size"),
    *("tensor_parallel", "sequence_parallel", "context_parallel", "pipeline_parallel", "expert_parallel"),
)
_STAGE_KEYS = ("first_stage_layers", "last_stage_layers")


def circumstances(config: Config, layout: Layout, gpu_bytes: int | None) -> dict[str, Any]:
    """Return what a choice of micro-batches depends on. A resume keeps the choice only if all of this is the same."""
    return {
        "gpu_bytes": gpu_bytes,
        "ranks": len(layout.ranks),
        "shared_with_running_engine": layout.colocated and bool(config.algorithm.staleness),
        "model.name": hub_id(config.model.name),
        "model.dtype": config.model.dtype,
        "longest_sample": longest_sample(config),
        "models": len(models_on_ranks(config)),
        "model.lora.rank": config.model.lora.rank,
        **{f"policy.{key}": getattr(config.policy, key) for key in _DECIDING_KEYS},
        **{f"policy.{key}": size for key in _STAGE_KEYS if (size := getattr(config.policy, key))},
    }


def from_estimate(choice: MicroBatch, policy: PolicyConfig) -> MicroBatching:
    """What the user set is kept exactly. What was left open may give way to a long sample."""
    if not choice.limit:
        log.warning("By the estimate, the free memory leaves no margin for a micro-batch. The run tries a small one.")
    limit_for_long_prefixes = max(choice.tokens, min(choice.limit, _LARGEST_EXCESS * choice.tokens))
    may_recompute = policy.activation_checkpointing is None and not choice.recompute
    return MicroBatching(
        tokens=choice.tokens,
        limit=policy.micro_batch_tokens or limit_for_long_prefixes,
        recompute=choice.recompute,
        recompute_above=choice.limit if may_recompute else None,
    )


class MicroBatchSize:
    """This is the micro-batching of one model. It is kept under the model's role in `saved`, in the run's state."""

    def __init__(self, role: str, saved: dict[str, Any], trained: bool, chosen: MicroBatching | None = None) -> None:
        self.role = role
        self._saved = saved
        self._trained = trained
        self._chosen = chosen

    @property
    def current(self) -> MicroBatching:
        return MicroBatching(**self._saved[self.role])

    def choose(self, default: MicroBatching) -> None:
        """Take what was saved, or else what was chosen for this machine, or else the backend's default."""
        origin = ", as before" if self.role in self._saved else ""
        self._saved.setdefault(self.role, asdict(self._chosen or default))
        log.info("The %s takes %s%s.", self.role, self._describe(), origin)

    def shrink(self, error: DeviceMemoryError, trains: bool) -> str:
        """Go on with less than what failed, and return a message that says so. Raises if nothing is left to shrink."""
        current = self.current
        if error.divisible and (half := min(error.tokens, current.limit) // 2):
            tokens = min(current.tokens, half)
            smaller = replace(current, tokens=tokens, limit=tokens)
        elif trains and not current.recompute:
            smaller = replace(current, recompute=True, recompute_above=None)
        else:
            recomputed = ", although its layers are recomputed" if trains else ""
            raise UserError(
                f"{error}\nThe {self.role} has nothing left to shrink: its micro-batch of {error.tokens:,} tokens "
                f"cannot be split{recomputed}. What would help: a lower model.max_seq_len or "
                f"generation.max_new_tokens; a larger policy.context_parallel; {LESS_STATE}."
            ) from None
        self._saved[self.role] = asdict(smaller)
        return f"{error}\nThe {self.role} goes on with {self._describe()}."

    def _describe(self) -> str:
        current = self.current
        size = f"micro-batches of {current.tokens:,} tokens"
        if self._trained and current.recompute:
            return f"{size}, with recomputation"
        if self._trained and current.recompute_above is not None:
            return f"{size}, with recomputation for samples of more than {current.recompute_above:,}"
        return size
