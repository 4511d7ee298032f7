"""The `algorithm` group. Its presets, such as dapo, are files under conf/algorithm."""

from dataclasses import dataclass

from rlx.config.fields import Component, key


@dataclass
class GrpoConfig(Component):
    _target_: str = "rlx.trainers.rl.RLTrainer"

    prompts_per_step: int = key(8, "groups in a batch", ge=1)
    group_size: int = key(8, "episodes for each prompt", ge=1)
    max_staleness: int = key(0, "steps that sampling may run ahead of training; 0 is synchronous", ge=0)
    minibatches: int = key(1, "optimizer steps that a batch is split into", ge=1)
    passes: int = key(1, "times that each batch is trained on", ge=1)

    dynamic_sampling: bool = key(False, "replace groups whose unshaped rewards are all equal")
    max_filtered_batches: int = key(10, "stop if one step replaces more than so many batches' worth of groups", ge=1)
    reward_source_range: list[float] = key([0.0, 1.0], "rewards are clamped to this...", min_length=2, max_length=2)
    reward_target_range: list[float] | None = key(
        None, "...and mapped linearly onto this; null does neither", min_length=2, max_length=2
    )
    overlong_fraction: float = key(0.0, "penalise answers that enter this last share of max_new_tokens", ge=0, le=1)
    overlong_penalty: float = key(1.0, "the penalty at the limit; it grows linearly until there", ge=0)
    mask_truncated: bool = key(False, "leave answers that hit the token limit out of the baseline and the loss")

    baseline: str = key("mean", "what a reward is compared with", choices=("mean", "leave_one_out", "none"))
    advantage_normalization: str = key(
        "group", "divide by the group's deviation, or whiten over all tokens", choices=("group", "batch", "none")
    )

    loss: str = key("clipped", "the policy loss", choices=("clipped", "gspo", "cispo", "reinforce"))
    loss_normalization: str = key("token", "what the loss is a mean over", choices=("token", "sequence", "constant"))
    clip_low: float = key(0.2, "the ratio is clipped below at 1 - clip_low", ge=0, le=1)
    clip_high: float = key(0.2, "the ratio is clipped above at 1 + clip_high", ge=0)
    dual_clip: float | None = key(None, "bound on the ratio where the advantage is negative", gt=1)

    kl_coef: float = key(0.0, "weight of the KL to the starting model; at 0 no reference is loaded", ge=0)
    kl_estimator: str = key("k3", "how the KL is estimated", choices=("k1", "k2", "k3"))
    kl_in_reward: bool = key(False, "subtract the KL from the advantages instead of adding it to the loss")

    importance_correction: str = key(
        "auto",
        "weights for the gap between sampler and trainer; auto is tis if max_staleness > 0, else none",
        choices=("auto", "none", "tis", "icepop", "sequence_mask"),
    )
    importance_min: float | None = key(None, "lower bound; null is 0 (tis), 0.5 (icepop), 0.999 (sequence_mask)", ge=0)
    importance_max: float | None = key(None, "upper bound; null is 2 (tis), 5 (icepop), 1.002 (sequence_mask)", gt=0)

    @property
    def correction(self) -> str:
        if self.importance_correction != "auto":
            return self.importance_correction
        return "tis" if self.max_staleness else "none"

    @property
    def importance_bounds(self) -> tuple[float, float]:
        low, high = {"icepop": (0.5, 5.0), "sequence_mask": (0.999, 1.002)}.get(self.correction, (0.0, 2.0))
        return low if self.importance_min is None else self.importance_min, self.importance_max or high
