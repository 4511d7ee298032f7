"""What the sampler and the trainer of a masked model must agree on, and the combinations that cannot work."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rlx.config.algorithms import DiffuGrpoConfig, GrpoConfig, JustGrpoConfig, Scoring
from rlx.config.checkpoint_patterns import one_model_of
from rlx.config.paths import adapter_base, is_adapter, is_checkpoint, kept_start_model
from rlx.config.schema import Config


@dataclass(frozen=True)
class Diffusion:
    """This is the decoding schedule of a masked diffusion model, which its sampler and its trainer share.

    An answer starts as a canvas of mask tokens. That is unmasked a block at a time, and each block in steps.
    """

    scoring: Scoring
    canvas: int  # the number of mask tokens that an answer starts as
    block_size: int
    steps_per_block: int
    by_confidence: bool = False
    block_causal: bool = False
    prompt_mask: float = 0.0
    seed: int = 0

    @classmethod
    def of(cls, config: Config) -> Self | None:
        algorithm, generation = config.algorithm, config.generation
        if not config.model.masked or not algorithm.scoring:
            return None
        size = min(generation.block_size or generation.max_new_tokens, generation.max_new_tokens)
        default_order = "left_to_right" if isinstance(algorithm, JustGrpoConfig) else "confidence"
        return cls(
            scoring=algorithm.scoring,
            canvas=generation.max_new_tokens,
            block_size=size,
            steps_per_block=generation.steps_per_block or size,
            by_confidence=(generation.order or default_order) == "confidence",
            block_causal=config.model.block_causal,
            prompt_mask=algorithm.prompt_mask if isinstance(algorithm, DiffuGrpoConfig) else 0.0,
            seed=config.run.seed,
        )

    def blocks(self, length: int) -> list[range]:
        """Returns the blocks of a canvas of this length. The last may be shorter."""
        return [range(length)[start : start + self.block_size] for start in range(0, length, self.block_size)]

    def steps(self, block: range) -> list[range]:
        """Returns the positions that each step fills from left to right. Another order fills as many in each step."""
        count = math.ceil(self.steps_per_block * len(block) / self.block_size)
        ends = [math.ceil(len(block) * step / count) for step in range(count + 1)]
        return [block[ends[step] : ends[step + 1]] for step in range(count)]


def is_masked(config: Config) -> bool:
    """Tells whether the model is a masked one, as far as that shows without the hub."""
    if config.model.mask_token or (isinstance(config.algorithm, GrpoConfig) and config.algorithm.scoring):
        return True
    folder = kept_start_model(config.model.name, config.run.dir) or Path(one_model_of(config.model.name))
    with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged file is reported when it is loaded
        if is_checkpoint(str(folder)):
            return bool(json.loads((folder.resolve().parents[1] / "run.json").read_bytes())["identity"]["model.masked"])
        folder = Path(adapter_base(str(folder))[0]) if is_adapter(str(folder)) else folder
        return json.loads((folder / "config.json").read_bytes())["architectures"][0].endswith("ForMaskedLM")
    return False


def diffusion_problems(config: Config) -> Iterator[str]:
    algorithm, policy = config.algorithm, config.policy
    if not (diffusion := Diffusion.of(config)):
        if config.model.masked:
            yield f"algorithm={algorithm.name} takes no masked model: choose just_grpo, diffu_grpo, sft or eval."
        elif isinstance(algorithm, GrpoConfig) and algorithm.scoring:
            yield f"algorithm={algorithm.name} is for masked models. Remove model.masked=false, or choose grpo."
        return
    if diffusion.steps_per_block > diffusion.block_size:
        yield f"generation.steps_per_block is above the {diffusion.block_size} tokens of a block. Lower it."
    if diffusion.block_causal and not config.generation.block_size:
        yield "model.block_causal needs the size of the model's blocks. Set generation.block_size."
    if algorithm.trains and (policy.package or policy.ranks_per_batch > 1):
        yield "A masked model trains under policy=fsdp, without tensor or context parallelism. Use policy.workers."
    if isinstance(algorithm, JustGrpoConfig) and diffusion.by_confidence:
        yield "algorithm=just_grpo is exact only from left to right. Remove generation.order, or choose diffu_grpo."
    if isinstance(algorithm, GrpoConfig) and (
        algorithm.loss_normalization == "sequence" or algorithm.effective_importance_correction == "sequence_mask"
    ):
        yield (
            "A masked model's answer is trained in separate passes, so its loss must be a sum over tokens. "
            "That rules out loss=gspo, loss_normalization=sequence and importance_correction=sequence_mask."
        )
    if isinstance(algorithm, GrpoConfig) and algorithm.has_plugin_loss:
        yield (
            f"algorithm.loss={algorithm.loss} is given whole sequences, but a masked model's answer is trained in "
            "separate passes. Choose clipped, cispo or reinforce."
        )
    if config.needs_engines and config.generation.package:
        yield from _fork_problems(config)


def _fork_problems(config: Config) -> Iterator[str]:
    generation, algorithm = config.generation, config.algorithm
    if generation.name == "trtllm":
        yield "generation=trtllm decodes no masked model. Choose torch, or a fork of vllm or sglang."
    elif not generation.python:
        yield f"For a masked model, generation={generation.name} must be a fork. Name its Python in generation.python."
    if algorithm.staleness:
        yield "A fork cannot go on with a half-filled canvas after a weight sync. Set algorithm.max_staleness=0."
    elif isinstance(algorithm, DiffuGrpoConfig) and algorithm.effective_importance_correction != "none":
        yield "A fork does not report diffu_grpo's one-pass scores. Set algorithm.importance_correction=none."
