"""This module lists the metrics of docs/metrics.md, so that `checkpoint.metric` is checked before the run."""

import re

from rlx.config.algorithms import AlgorithmConfig, DistillConfig, PpoConfig

METRICS = (
    "step",
    "train/reward",
    "train/shaped_reward",
    "train/loss",
    "train/grad_norm",
    "train/lr",
    "train/kl",
    "train/entropy",
    "train/length",
    "train/turns",
    "train/truncated",
    "train/clip_fraction",
    "train/importance_out_of_bounds",
    "train/groups_all_right",
    "train/groups_all_wrong",
    "train/groups_uniform",
    "train/logprob_error",
    "train/staleness_max",
    "train/staleness_mean",
    "train/epoch",
    "train/filtered_groups",
    "train/too_long_prompts",
    "train/failed_episodes",
    "val/reward",
    "val/length",
    "val/turns",
    "val/truncated",
    "val/too_long_prompts",
    "val/failed_episodes",
    "tokens/generated",
    "tokens/trained",
    "tokens/computed",
    "time/step",
    "time/rollout",
    "time/train",
    "time/sync",
    "time/validation",
    "time/trainer_idle_share",
    "time/engine_idle_share",
)

_SUPERVISED = (
    *("step", "train/loss", "train/grad_norm", "train/lr", "train/epoch", "train/too_long_prompts", "val/loss"),
    *("val/too_long_prompts", "tokens/trained", "tokens/computed", "time/step", "time/train", "time/validation"),
)
_OF_VALIDATION_ANSWERS = ("val/reward", "val/length", "val/turns", "val/truncated", "val/failed_episodes")
_PAIRS = ("train/accuracy", "train/margin", "val/accuracy", "val/margin")
_WITH_A_TEACHER = ("train/teacher_kl", "val/teacher_kl")
_OWN = {
    "ppo": ("train/value_loss", "train/value_grad_norm", "train/explained_variance"),
    "dpo": _PAIRS,
    "rm": _PAIRS,
}


def metrics_of(algorithm: AlgorithmConfig, validates_by_reward: bool = False) -> tuple[str, ...]:
    names = (*(METRICS if algorithm.samples else _SUPERVISED), *_OWN.get(algorithm.name, ()))
    if validates_by_reward:
        names += _OF_VALIDATION_ANSWERS
    if isinstance(algorithm, DistillConfig) or (isinstance(algorithm, PpoConfig) and algorithm.teacher_names):
        return (*names, *_WITH_A_TEACHER)
    return names


def is_of_validation_answers(metric: str) -> bool:
    """Return whether only a validation that samples gives this metric, for all prompts or for a part of them."""
    of_all_prompts = re.sub(r"^val/(env|benchmark)/[^/]+/", "val/", metric)
    return of_all_prompts in _OF_VALIDATION_ANSWERS or metric.startswith("val/reward/")


def best_end(metric: str) -> str:
    return "min" if metric.endswith(("loss", "kl", "error")) else "max"
