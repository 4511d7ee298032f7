"""This module decides how a run fits itself into the memory that it has.

The dry run and the run itself decide by these functions.
"""

from dataclasses import dataclass

from rlx.config.memory.shape import ModelShape
from rlx.config.memory.training import RankMemory

GIB = 2**30
PROCESS_BYTES = 3 * GIB // 2  # on a GPU, outside torch's allocator: a CUDA context, its kernels and NCCL's buffers
_USABLE = 0.9  # of free memory; the rest is left for fragmentation and for the error of the estimate
_AMPLE_TOKENS = 16384  # on one rank; a larger micro-batch is no faster
_FEWEST_TOKENS = 2048  # on one rank; a smaller micro-batch loses more time than recomputation does
_MOST_ENGINE_SHARE = 0.85
_LEAST_ENGINE_SHARE = 0.05


@dataclass(frozen=True)
class MicroBatch:
    """This is the size of a rank's micro-batches, and whether their activations are recomputed."""

    tokens: int  # to aim at
    limit: int  # the most tokens that fit, for a long sample or to keep a shared prefix whole; 0 if none do
    recompute: bool


def choose_micro_batch(
    memory: RankMemory, free: float, longest: int, recompute: bool | None = None, tokens: int | None = None
) -> MicroBatch:
    """Choose for a rank with `free` bytes beside the state of all its models, whose longest sample has so many tokens.

    `recompute` and `tokens` are the user's settings, and are kept where they are not None. The longest sample fits
    if it is within the result's `limit`.
    """
    usable, ranks = _USABLE * free, memory.policy.context_parallel
    if not memory.most_tokens(usable, recompute is not False):
        # The estimate may err, and a run can shrink its micro-batch but never grows it.
        return MicroBatch(tokens or _FEWEST_TOKENS * ranks, 0, recompute is not False)
    if recompute is None:
        needed = max(longest, tokens or _FEWEST_TOKENS * ranks)
        kept, recomputed = (memory.most_tokens(usable, choice) for choice in (False, True))
        recompute = kept < needed and recomputed > kept
    limit = memory.most_tokens(usable, recompute)
    # A power of two, since attention pads a micro-batch to one.
    largest = 1 << max(min(limit, _AMPLE_TOKENS * ranks).bit_length() - 1, 0)
    return MicroBatch(tokens or largest, limit, recompute)


@dataclass(frozen=True)
class EngineMemory:
    """This is the memory of one engine, on each of its `tensor_parallel` devices. Every figure is in bytes."""

    shape: ModelShape
    dtype_bytes: int = 2
    tensor_parallel: int = 1

    @property
    def weights(self) -> int:
        return self.dtype_bytes * self.shape.parameters // self.tensor_parallel

    def cache(self, tokens: int) -> int:
        """Count the keys, the values and the recurrent state of one sequence of this length."""
        per_token = self.shape.cache_bytes_per_token(self.dtype_bytes, self.tensor_parallel)
        return tokens * per_token + self.shape.state_bytes // self.tensor_parallel


def engine_share(total: float, trainer: float | None) -> float:
    """Return the fraction of a GPU's `total` bytes for an engine's weights and cache.

    `trainer` is what a training rank holds on that GPU while the engine samples: 0 if it moves to host memory, its
    resting state if it stays, and its peak if it trains meanwhile. It is None if no rank shares the GPU.
    """
    taken = 0 if trainer is None else trainer + PROCESS_BYTES
    return max(_MOST_ENGINE_SHARE - taken / total, _LEAST_ENGINE_SHARE)


def must_offload(
    engine: EngineMemory, total: float, resting: float, tokens: int, staying: float = 0, sequences: int = 1
) -> bool:
    """Return whether a trainer that holds `resting` bytes should move to host memory while its GPU samples.

    The engine would cache at most `sequences` of `tokens` each. Moving takes time at every step, so the trainer stays
    if the engine has room for those, or for half of what it could cache once the trainer has left. `staying` bytes
    remain on the GPU either way.
    """
    beside, alone = (engine_share(total, trainer) * total - engine.weights for trainer in (staying + resting, staying))
    return resting > 0 and beside < max(min(sequences * engine.cache(tokens), alone / 2), 0)


def share_for_training(memory: RankMemory, engine: EngineMemory, total: float, state: float, longest: int) -> float:
    """Return the bytes to leave for a micro-batch on a GPU that samples and trains at the same time.

    The trainer and the engine's cache get half of what is spare each, unless the longest sample needs more than that
    or an ample micro-batch needs less.
    """
    spare = engine_share(total, state) * total - engine.weights
    needed = memory.working(longest, recompute=memory.policy.activation_checkpointing is not False)
    return max(needed, min(memory.working(_AMPLE_TOKENS, recompute=False), spare / 2))
