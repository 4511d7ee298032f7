"""The `algorithm` group. Its presets, such as dapo, are files under conf/algorithm."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from rlx.config.fields import Component, changed, key

Scoring = Literal["exact", "one_pass", "noised"]
LOSSES = ("clipped", "gspo", "cispo", "reinforce")

_GAP_MEASURES = (
    *("mult_prob_error", "seq_sum_k1", "seq_sum_k2", "seq_sum_k3", "seq_mean_k1", "seq_mean_k2", "seq_mean_k3"),
    *("seq_max_k2", "seq_max_k3"),
)


@dataclass
class AlgorithmConfig(Component):
    """These are the keys of every algorithm. Its `_target_` is the function that holds its loop."""

    prompts_per_step: int = key(8, "tasks in a step", ge=1)

    name: ClassVar[str]  # of the option
    samples: ClassVar[bool] = True  # whether it plays episodes, and so needs engines
    trains: ClassVar[bool] = True
    scoring: ClassVar[Scoring | None] = None  # how it scores a masked model; None if it cannot take one
    primary_metric: ClassVar[str] = "val/reward"  # its held-out metric

    @property
    def staleness(self) -> int:
        return 0


@dataclass
class GrpoConfig(AlgorithmConfig):
    """GRPO compares the episodes of one prompt with each other. Every RL algorithm has its keys."""

    _target_: str = "rlx.trainers.rl.train"
    group_size: int = key(8, "episodes for each prompt", ge=1)
    max_staleness: int = key(0, "steps that sampling may run ahead of training; 0 is synchronous", ge=0)
    minibatches: int = key(
        1, "optimizer steps that a batch is split into; 0 chooses up to 4, or 1 if passes is above 1", ge=0
    )
    passes: int = key(1, "times that each batch is trained on", ge=1)

    dynamic_sampling: bool = key(False, "replace groups whose unshaped rewards are all equal")
    max_filtered_batches: int = key(10, "stop if one step replaces more than so many batches' worth of groups", ge=1)
    curriculum: bool = key(False, "play a task more rarely, the nearer its recent pass rate is to 0 or to 1")
    curriculum_pass_reward: float = key(1.0, "an episode passes if its reward is at least this")
    curriculum_decay: float = key(0.3, "weight of a task's earlier pass rate beside its latest group's", ge=0, lt=1)
    curriculum_min_probability: float = key(0.05, "chance to play a task that always passes, or never", ge=0.01, lt=1)
    reward_source_range: list[float] | None = key(
        None,
        "[low, high]: clamp rewards to it, and map it onto reward_target_range; null is [0, 1], without a clamp",
        min_length=2,
        max_length=2,
    )
    reward_target_range: list[float] | None = key(
        None,
        "[low, high]: rescale rewards linearly from reward_source_range to this; null leaves them alone",
        min_length=2,
        max_length=2,
    )
    overlong_fraction: float = key(0.0, "penalise answers that enter this last share of their token limit", ge=0, le=1)
    overlong_scope: str = key(
        "turn",
        "measure each answer against its own limit, or all of an episode's together against max_new_tokens",
        choices=("turn", "episode"),
    )
    overlong_penalty: float = key(
        1.0, "the penalty for an answer at its token limit; it grows linearly until there", ge=0
    )
    mask_truncated: bool = key(False, "leave answers that hit the token limit out of the baseline and the loss")

    combine_rewards: str = key(
        "sum", "gdpo compares each part of the reward within its group before adding them", choices=("sum", "gdpo")
    )
    baseline: str = key("mean", "what a reward is compared with", choices=("mean", "leave_one_out", "none"))
    advantage_normalization: str = key(
        "group", "divide by the group's deviation, or whiten over all tokens", choices=("group", "batch", "none")
    )
    advantage: str | None = key(
        None, "dotted path of f(group), in place of the baseline and the group's deviation", min_length=1
    )
    advantage_args: dict[str, Any] = key({}, "keyword arguments of algorithm.advantage")
    advantage_clip_low: float | None = key(None, "advantages are clamped to at least this, such as -5", le=0)
    advantage_clip_high: float | None = key(None, "advantages are clamped to at most this", ge=0)

    loss: str = key("clipped", f"the policy loss: {', '.join(LOSSES)}, or the dotted path of a function of your own")
    loss_args: dict[str, Any] = key({}, "keyword arguments of a loss of your own")
    loss_normalization: str = key("token", "what the loss is a mean over", choices=("token", "sequence", "constant"))
    clip_low: float = key(0.2, "the ratio is clipped below at 1 - clip_low", ge=0, le=1)
    clip_high: float = key(0.2, "the ratio is clipped above at 1 + clip_high", ge=0)
    dual_clip: float | None = key(None, "bound on the ratio where the advantage is negative", gt=1)
    entropy_coef: float = key(0.0, "weight of a bonus for the policy's entropy; a negative one is a penalty")

    kl_coef: float = key(0.0, "weight of the KL to the starting model; at 0 no reference is loaded", ge=0)
    kl_estimator: str = key("k3", "how the KL is estimated", choices=("k1", "k2", "k3"))
    kl_in_reward: bool = key(False, "subtract the KL from the advantages instead of adding it to the loss")

    importance_correction: str = key(
        "auto",
        "weights for the gap between sampler and trainer; auto is tis for a stale or quantised sampler, else none",
        choices=("auto", "none", "tis", "icepop", "sequence_mask"),
    )
    quantized_sampler: bool | None = key(None, "whether the sampler is quantised; null goes by generation.engine_args")
    importance_min: float | None = key(
        None, "lower bound of the importance weights; null is 0 (tis), 0.5 (icepop), 0.999 (sequence_mask)", ge=0
    )
    importance_max: float | None = key(
        None, "upper bound of the importance weights; null is 2 (tis), 5 (icepop), 1.002 (sequence_mask)", gt=0
    )
    seq_logprob_error_threshold: float | None = key(
        None, "drop from the loss each episode whose gap between sampler and trainer is above this, such as 2", gt=0
    )
    seq_logprob_error_measure: str = key(
        "mult_prob_error", "how seq_logprob_error_threshold measures an episode's gap", choices=_GAP_MEASURES
    )

    name = "grpo"

    @property
    def staleness(self) -> int:
        return self.max_staleness

    @property
    def has_plugin_loss(self) -> bool:
        return "." in self.loss

    @property
    def effective_importance_correction(self) -> str:
        """This is `importance_correction` with `auto` resolved."""
        if self.importance_correction != "auto":
            return self.importance_correction
        # A fork of an engine reports other scores than the one-pass ones, so their ratio would mean nothing.
        corrects_quantization = self.quantized_sampler and self.scoring != "one_pass"
        return "tis" if self.max_staleness or corrects_quantization else "none"

    @property
    def clamps_advantages(self) -> bool:
        return self.advantage_clip_low is not None or self.advantage_clip_high is not None

    @property
    def optimizer_steps(self) -> int:
        """So many are taken on each batch. The first starts from the old policy, so its ratio is exactly 1."""
        return self.minibatches * self.passes

    @property
    def importance_bounds(self) -> tuple[float, float]:
        low, high = {"icepop": (0.5, 5.0), "sequence_mask": (0.999, 1.002)}.get(
            self.effective_importance_correction, (0.0, 2.0)
        )
        return low if self.importance_min is None else self.importance_min, self.importance_max or high


@dataclass
class TeacherConfig(GrpoConfig):
    """These are the keys of the algorithms that can learn from a teacher: distill, and ppo."""

    teacher: str | None = key(None, "a hub id or a folder, with the student's tokenizer", min_length=1)
    teachers: dict[str, Any] = key({}, "by environment or source, a teacher to use instead of algorithm.teacher")
    top_k: int | None = key(None, "match so many of the teacher's most probable tokens; null is the sampled one", ge=1)
    forward_share: float = key(0.0, "with top_k, the share of KL(teacher, student); the rest is reverse", ge=0, le=1)
    reward_weight: float = key(1.0, "weight of the rewards' advantages beside the teacher", ge=0)

    @property
    def teacher_names(self) -> list[str]:
        names = [name for name in (self.teacher, *self.teachers.values()) if name]
        return list(dict.fromkeys(names))


@dataclass
class PpoConfig(TeacherConfig):
    """PPO takes each token's advantage from a critic."""

    prompts_per_step: int = changed(AlgorithmConfig, "prompts_per_step", 64)
    group_size: int = changed(GrpoConfig, "group_size", 1)
    baseline: str = changed(GrpoConfig, "baseline", "none")
    advantage_normalization: str = changed(GrpoConfig, "advantage_normalization", "batch")
    gamma: float = key(1.0, "discount from one sampled token to the next", ge=0, le=1)
    gae_lambda: float = key(0.95, "GAE's lambda; 1 trusts the rewards alone, and 0 the critic", ge=0, le=1)
    value_clip: float | None = key(0.2, "how far a value may move within a step; null does not clip", gt=0)
    critic: str | None = key(None, "the model that the critic starts from; null is model.name", min_length=1)
    critic_lr: float = key(1e-5, "the critic's peak learning rate; the rest of optim is shared", ge=0)
    critic_warmup_steps: int = key(0, "first steps in which only the critic trains", ge=0)

    name = "ppo"


@dataclass
class DistillConfig(TeacherConfig):
    """On-policy distillation pulls the policy towards a teacher, on the answers that the policy samples."""

    prompts_per_step: int = changed(AlgorithmConfig, "prompts_per_step", 64)
    group_size: int = changed(GrpoConfig, "group_size", 1)
    baseline: str = changed(GrpoConfig, "baseline", "none")
    advantage_normalization: str = changed(GrpoConfig, "advantage_normalization", "none")
    reward_weight: float = changed(TeacherConfig, "reward_weight", 0.0)

    name = "distill"
    primary_metric = "val/teacher_kl"


@dataclass
class JustGrpoConfig(GrpoConfig):
    """JustGRPO is GRPO on the exact log-probabilities of a masked model that decodes from left to right."""

    train_fraction: float = key(1.0, "train on this share of each block: the least likely tokens", gt=0, le=1)

    name = "just_grpo"
    scoring = "exact"


@dataclass
class DiffuGrpoConfig(GrpoConfig):
    """Diffu-GRPO is GRPO on a masked model's log-probabilities as one forward pass estimates them."""

    prompt_mask: float = key(0.15, "chance that a token of the prompt is masked in the scoring pass", ge=0, lt=1)

    name = "diffu_grpo"
    scoring = "one_pass"


@dataclass
class SupervisedConfig(AlgorithmConfig):
    """These are the keys of the algorithms that train on written answers."""

    _target_: str = "rlx.trainers.supervised.train"
    prompts_per_step: int = changed(AlgorithmConfig, "prompts_per_step", 32)

    samples = False
    primary_metric = "val/loss"
    pairs: ClassVar[bool] = True  # whether a row holds a chosen and a rejected answer


@dataclass
class SftConfig(SupervisedConfig):
    """Supervised fine-tuning trains on demonstrations."""

    train_on: str = key("all", "which of a conversation's assistant turns carry loss", choices=("all", "last"))

    name = "sft"
    pairs = False
    scoring = "noised"


@dataclass
class DpoConfig(SupervisedConfig):
    """Direct preference optimization trains on pairs of a chosen and a rejected answer."""

    beta: float = key(0.1, "scale of the implicit reward; a higher one stays closer to the starting model", gt=0)
    length_normalize: bool = key(False, "take the mean of an answer's log-ratios instead of their sum")
    sft_weight: float = key(0.0, "weight of the SFT loss on the chosen answers", ge=0)

    name = "dpo"


@dataclass
class RmConfig(SupervisedConfig):
    """This trains a reward model on pairs of a chosen and a rejected answer."""

    name = "rm"


@dataclass
class EvalConfig(AlgorithmConfig):
    """An evaluation samples and scores, and trains nothing."""

    _target_: str = "rlx.trainers.evaluation.evaluate"
    prompts_per_step: int = changed(AlgorithmConfig, "prompts_per_step", 256)
    k: list[int] = key([], "the values of k in pass@k and cons@k; empty is 1 and validation.samples_per_prompt")
    confidence: float = key(0.95, "the confidence level of the intervals", gt=0, lt=1)

    name = "eval"
    trains = False
    scoring = "exact"
