"""This module lists the metrics of docs/metrics.md, so that `checkpoint.metric` is checked before the run."""

import re
from difflib import get_close_matches

from rlx.config.algorithms import DistillConfig, GrpoConfig, PpoConfig
from rlx.config.routers import has_experts
from rlx.config.schema import Config

METRICS = (
    "step",
    "train/reward",
    "train/reward_min",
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
_OF_MISSING_ANSWERS = ("val/skipped_prompts", "val/reward_floor")  # logged only where some are missing
_PAIRS = ("train/accuracy", "train/margin", "val/accuracy", "val/margin")
_WITH_A_TEACHER = ("train/teacher_kl", "val/teacher_kl")
_OWN = {
    "ppo": ("train/value_loss", "train/value_grad_norm", "train/explained_variance"),
    "dpo": _PAIRS,
    "rm": _PAIRS,
}


def metrics_of(config: Config) -> tuple[str, ...]:
    """Return the metrics of this run whose names are rlx's."""
    algorithm, generation = config.algorithm, config.generation
    names = [*(METRICS if algorithm.samples else _SUPERVISED), *_OWN.get(algorithm.name, ())]
    if config.validates_by_reward:
        names += _OF_VALIDATION_ANSWERS
    if config.needs_engines:
        names += _OF_MISSING_ANSWERS
    if algorithm.samples:
        names += ["train/skipped_prompts", "sync/bytes"]
    if config.needs_engines and generation.thinking_budget:
        names += ["train/thinking_budget_hit", "val/thinking_budget_hit"]
    if algorithm.trains and not config.model.masked and has_experts(config.model) is not False:
        names += ["train/expert_load_max", "train/experts_unused"]
    if algorithm.trains and config.policy.router_balance_coef:
        names.append("train/router_balance_loss")
    if config.replays_routes:
        names += ["train/router_mismatch", "train/router_conflicts"]
    if isinstance(algorithm, DistillConfig) or (isinstance(algorithm, PpoConfig) and algorithm.teacher_names):
        names += _WITH_A_TEACHER
    if isinstance(algorithm, GrpoConfig):
        optional = {
            "train/policy_entropy": algorithm.entropy_coef or algorithm.has_plugin_loss,
            "train/advantage_clip_fraction": algorithm.clamps_advantages,
            "train/dropped_episodes": algorithm.seq_logprob_error_threshold,
            "train/kept_set_size": generation.truncates,
            "curriculum/pass_rate": algorithm.curriculum,
            "curriculum/tasks_seen": algorithm.curriculum,
        }
        names += [name for name, is_measured in optional.items() if is_measured]
        if algorithm.has_plugin_loss:
            names.remove("train/clip_fraction")
    return tuple(names)


def may_be_named_by_user(config: Config, metric: str) -> bool:
    """Return whether the user's rewards, data or plug-ins may give a metric of this name."""
    algorithm = config.algorithm
    prefixes = ["val/reward/", "val/env/", "val/benchmark/"]
    if algorithm.samples:
        prefixes += ["train/reward/", "train/env/", "env/"]
    if isinstance(algorithm, GrpoConfig) and algorithm.has_plugin_loss:
        prefixes.append("train/loss/")
    if isinstance(algorithm, GrpoConfig) and algorithm.advantage:
        prefixes.append("train/advantage/")
    if metric.startswith(tuple(prefixes)):
        return True
    # A callback may add any name, but one that is nearly rlx's is a slip.
    return bool(config.run.callbacks) and not get_close_matches(metric, metrics_of(config), cutoff=0.85)


def is_of_validation_answers(metric: str) -> bool:
    """Return whether only a validation that samples gives this metric, for all prompts or for a part of them."""
    of_all_prompts = re.sub(r"^val/(env|benchmark)/[^/]+/", "val/", metric)
    return of_all_prompts in (*_OF_VALIDATION_ANSWERS, *_OF_MISSING_ANSWERS) or metric.startswith("val/reward/")


def best_end(metric: str) -> str:
    of_routers = ("train/router_mismatch", "train/router_conflicts", "train/expert_load_max", "train/experts_unused")
    return "min" if metric.endswith(("loss", "kl", "error")) or metric in of_routers else "max"
