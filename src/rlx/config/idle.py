"""This module finds the keys that nothing reads in a run.

They are not errors, since a switch may turn a feature of a recipe off.
"""

from collections.abc import Collection, Iterator
from dataclasses import fields
from typing import Any

from rlx.config.algorithms import AlgorithmConfig, GrpoConfig, TeacherConfig
from rlx.config.clusters import SLURM_KEYS
from rlx.config.routers import has_experts
from rlx.config.schema import Config

Feature = tuple[Any, str, list[str]]  # whether it is on, what turns it on, and the keys that need it


def idle_keys(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each key or section, with what it needs."""
    for is_on, needs, keys in (*_general(config), *_algorithm(config.algorithm), *_rewards(config)):
        yield from ((key, needs) for key in keys if not is_on)


def idle_clip(algorithm: AlgorithmConfig, given: Collection[str]) -> str | None:
    """Return a warning, if the user or a preset has chosen a way to clip and the run has no ratio but 1."""
    if not isinstance(algorithm, GrpoConfig) or algorithm.optimizer_steps > 1 or algorithm.loss == "reinforce":
        return None
    if algorithm.has_plugin_loss:  # it reads no key of the clip, which `idle_keys` reports
        return None
    defaults = type(algorithm)()
    chosen = [
        f"algorithm.{name}={value}"
        for name in ("clip_low", "clip_high", "dual_clip", "value_clip")
        if (value := getattr(algorithm, name, None)) is not None
        and (value != getattr(defaults, name) or f"algorithm.{name}" in given)
    ]
    if algorithm.loss in ("gspo", "cispo"):
        chosen.insert(0, f"the clip of algorithm.loss={algorithm.loss}")
    if not chosen:
        return None
    return (
        f"With one optimizer step a batch, the ratio is exactly 1, so there is no effect of {', '.join(chosen)}. "
        "Set algorithm.minibatches or algorithm.passes above 1."
    )


def _general(config: Config) -> Iterator[Feature]:
    algorithm, validation = config.algorithm, [f"validation.{entry.name}" for entry in fields(config.validation)]
    sampling = [f"validation.{name}" for name in ("samples_per_prompt", "temperature", "top_p", "top_k")]
    episodes = "an algorithm that samples" + ("" if algorithm.name == "rm" else ", or validation.by_reward")
    yield config.needs_engines, episodes, ["rollout", "endpoint", "rewards", *sampling]
    yield config.needs_engines or config.model.masked, episodes, ["generation"]
    yield not algorithm.samples, "algorithm=sft or dpo, as this run has rewards anyway", ["validation.by_reward"]
    yield config.validates_by_reward, "validation.by_reward under sft or dpo", ["validation.answer_key"]
    yield not config.validates_by_reward, "an RL algorithm; set validation.temperature", ["generation.temperature"]
    decoding = [f"generation.{name}" for name in ("order", "block_size", "steps_per_block")]
    yield config.model.masked, "model.masked", ["model.mask_token", "model.block_causal", *decoding]
    training = ["optim", "model.lora", "run.steps", "run.validate_every", "run.profile", "data.shuffle"]
    training += ["run.epochs", "run.stop_at", "run.patience"]
    yield algorithm.trains, "training", training
    yield algorithm.trains, "training; set validation.temperature", ["generation.temperature"]
    truncation = ["generation.top_p", "generation.top_k"]
    yield algorithm.trains, "training; set validation.top_p or top_k", truncation
    yield not config.validates_by_reward, "an RL algorithm; set validation.top_p or top_k", truncation
    thinning, is_rl = ["run.save_rollouts_every", "run.save_rollout_groups"], algorithm.trains and algorithm.samples
    yield is_rl, "an RL algorithm; validation and evaluation save all their rollouts", thinning
    if is_rl and not config.run.save_rollouts_every:
        yield False, "run.save_rollouts_every", ["run.save_rollout_groups"]
        yield config.data.validates, "run.save_rollouts_every, or data.validation", ["run.save_tokens"]
    yield config.needs_ranks, "training or a reward model", ["policy"]
    yield not config.generation.package, "generation=torch", ["generation.max_cached_tokens"]
    yield algorithm.trains or not config.needs_ranks, "training", ["policy.router_replay"]
    routers = [f"policy.{name}" for name in ("freeze_router", "router_bias_rate", "router_balance_coef")]
    yield algorithm.trains or not config.needs_ranks, "training", routers
    is_dense = has_experts(config.model) is False
    yield not is_dense, "a mixture of experts", ["policy.freeze_router", "model.router_dtype"]
    yield config.policy.name != "megatron", "another backend; Megatron's routers are float32", ["model.router_dtype"]
    yield config.cluster.submit, "cluster=slurm", [f"cluster.{name}" for name in SLURM_KEYS]
    yield config.cluster.gpus_per_node != 0, "GPUs", ["cluster.gpu_memory_gb"]
    yield config.cluster.image, "cluster.image", ["cluster.python"]
    yield config.data.validates or not algorithm.trains, "data.validation", validation


def _algorithm(algorithm: AlgorithmConfig) -> Iterator[Feature]:
    if isinstance(algorithm, GrpoConfig):
        overlong = ["algorithm.overlong_penalty", "algorithm.overlong_scope"]
        yield algorithm.overlong_fraction, "algorithm.overlong_fraction", overlong
        yield algorithm.reward_target_range, "algorithm.reward_target_range", ["algorithm.reward_source_range"]
        yield algorithm.kl_coef, "algorithm.kl_coef", ["algorithm.kl_in_reward", "algorithm.kl_estimator"]
        yield algorithm.dynamic_sampling, "algorithm.dynamic_sampling", ["algorithm.max_filtered_batches"]
        curriculum = [f"algorithm.curriculum_{name}" for name in ("pass_reward", "decay", "min_probability")]
        yield algorithm.curriculum, "algorithm.curriculum", curriculum
        clip = ["algorithm.clip_low", "algorithm.clip_high"]
        yield algorithm.loss != "reinforce", "a loss that clips", clip
        yield not algorithm.has_plugin_loss, "a built-in loss; yours takes algorithm.loss_args", clip
        yield algorithm.has_plugin_loss, "a function of your own in algorithm.loss", ["algorithm.loss_args"]
        yield algorithm.advantage, "algorithm.advantage", ["algorithm.advantage_args"]
        replaced = ["algorithm.baseline"] if algorithm.baseline != "none" else []
        if algorithm.advantage_normalization == "group":
            replaced.append("algorithm.advantage_normalization")
        yield not algorithm.advantage, "rlx's own advantages, which algorithm.advantage replaces", replaced
        threshold = "algorithm.seq_logprob_error_threshold"
        yield algorithm.seq_logprob_error_threshold, threshold, ["algorithm.seq_logprob_error_measure"]
    if isinstance(algorithm, TeacherConfig) and not algorithm.teacher_names:
        yield False, "algorithm.teacher", ["algorithm.top_k", "algorithm.forward_share", "algorithm.reward_weight"]
    elif isinstance(algorithm, TeacherConfig):
        yield algorithm.top_k, "algorithm.top_k", ["algorithm.forward_share"]
        shaping = ["baseline", "combine_rewards", "overlong_fraction", "reward_target_range"]
        shaping += ["advantage", "advantage_clip_low", "advantage_clip_high"]
        yield algorithm.reward_weight, "algorithm.reward_weight", [f"algorithm.{name}" for name in shaping]


def _rewards(config: Config) -> Iterator[Feature]:
    for name, reward in config.rewards.items():
        judge = [f"rewards.{name}.{key}" for key in ("prompt", "max_score", "request", "api_key_env", "patience")]
        calls = [f"rewards.{name}.{key}" for key in ("max_concurrent", "retries", "timeout")]
        yield reward.url, f"rewards.{name}.url", judge
        yield reward.url or reward.function, "a function or a url", calls
