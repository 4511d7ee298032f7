"""Impossible combinations among the keys of an algorithm and of the rewards."""

import re
from collections.abc import Iterator

from rlx.config.algorithms import LOSSES, DistillConfig, EvalConfig, GrpoConfig, PpoConfig, RmConfig, TeacherConfig
from rlx.config.paths import model_problems
from rlx.config.rewards import COMPONENTS, ENV_REWARD, RewardConfig
from rlx.config.schema import Config
from rlx.errors import suggest


def algorithm_problems(config: Config) -> Iterator[str]:
    algorithm, may_come = config.algorithm, bool(config.cluster.after)
    if isinstance(algorithm, GrpoConfig):
        yield from _grpo(algorithm)
        yield from _advantages(algorithm)
        yield from _dropping(algorithm, config)
        if algorithm.combine_rewards == "gdpo" and not config.rewards:
            yield "algorithm.combine_rewards=gdpo needs parts. Name them under rewards, as in rewards.NAME.weight=1."
    if isinstance(algorithm, PpoConfig):
        yield from model_problems("algorithm.critic", algorithm.critic, may_come=may_come)
        if algorithm.loss == "gspo":
            yield "algorithm=ppo has an advantage for each token, and loss=gspo one ratio for all. Choose another loss."
    if isinstance(algorithm, DistillConfig):
        if not algorithm.teacher_names:
            yield "algorithm=distill has no teacher. Set algorithm.teacher, or algorithm.teachers.ENV for each."
        if algorithm.kl_in_reward:
            yield "algorithm=distill keeps any KL to the starting model in the loss. Set algorithm.kl_in_reward=false."
    if isinstance(algorithm, PpoConfig) and algorithm.teacher_names and not algorithm.reward_weight:
        yield "algorithm.reward_weight=0 leaves the critic without any effect. Raise it, or choose algorithm=distill."
    if isinstance(algorithm, TeacherConfig):
        yield from model_problems("algorithm.teacher", algorithm.teacher, may_come=may_come)
        for env, name in algorithm.teachers.items():
            if not isinstance(name, str):
                yield f"algorithm.teachers.{env}={name} is no model. Give a hub id or a folder."
            else:
                yield from model_problems(f"algorithm.teachers.{env}", name, may_come=may_come)
    if isinstance(algorithm, RmConfig) and config.model.lora.rank:
        yield "algorithm=rm trains a new head with all the weights. Set model.lora.rank=0."
    if config.validates_by_reward:
        if isinstance(algorithm, RmConfig):
            yield "algorithm=rm trains a model that writes no answers. Remove validation.by_reward."
        elif not config.data.validates:
            yield "validation.by_reward needs prompts to answer. Set data.validation or data.validation_fraction."
    if isinstance(algorithm, EvalConfig):
        if config.run.accept_changes:
            yield "An evaluation's results cannot mix settings. Remove run.accept_changes, and name a new run.dir."
        if min(algorithm.k, default=1) < 1:
            yield f"algorithm.k holds {min(algorithm.k)}. Each k is at least 1."


def reward_problems(config: Config) -> Iterator[str]:
    for name, reward in config.rewards.items():
        key = f"rewards.{name}"
        if name in (ENV_REWARD, COMPONENTS) and (reward.function or reward.model or reward.url):
            yield f"{key} is the environment's own reward, and takes only a weight. Give yours another name."
        if reward.function and (reward.model or reward.url):
            yield f"{key} has a function and a model or url. Make an entry for each."
        if isinstance(reward, RewardConfig) and reward.args and not reward.function:
            remedy = "Use env.reward_args" if name == ENV_REWARD else f"Set {key}.function, or remove them"
            yield f"{key}.args are the arguments of a function, and this entry has none. {remedy}."
        if reward.is_reward_model:
            yield from model_problems(f"{key}.model", reward.model, may_come=bool(config.cluster.after))
        if reward.url and not re.match(r"https?://[^/]|\{service\.", reward.url):
            yield f"{key}.url={reward.url} is not a URL. Write it as http://HOST:PORT/v1."
        if reward.url and not reward.model:
            yield f"{key}.model is not set: the name that the judge has at its url."
        if reward.url and "{completion}" not in reward.prompt:
            yield f"{key}.prompt has no {{completion}} in it. Put that where the model's answer should go."


def _advantages(algorithm: GrpoConfig) -> Iterator[str]:
    if algorithm.advantage and algorithm.combine_rewards == "gdpo":
        yield (
            "algorithm.advantage and algorithm.combine_rewards=gdpo each decide how a group's rewards are compared. "
            "Set algorithm.combine_rewards=sum; the function finds each part in group.components."
        )
    if algorithm.advantage_clip_low == 0 and algorithm.advantage_clip_high == 0:
        yield "algorithm.advantage_clip_low and advantage_clip_high are both 0, which leaves no advantage. Widen one."


def _dropping(algorithm: GrpoConfig, config: Config) -> Iterator[str]:
    threshold, measure = algorithm.seq_logprob_error_threshold, algorithm.seq_logprob_error_measure
    if threshold is None:
        return
    if threshold <= 1 and not measure.endswith(("k2", "k3")):
        yield (
            f"algorithm.seq_logprob_error_threshold={threshold:g} would drop every episode: {measure} is a ratio, "
            "which is 1 where there is no gap. Choose a threshold above 1."
        )
    if algorithm.scoring == "one_pass" and config.generation.package:
        yield (
            f"Under algorithm={algorithm.name}, generation={config.generation.name} reports other scores than the "
            "trainer's, so their gap means nothing. Remove algorithm.seq_logprob_error_threshold."
        )


def _grpo(algorithm: GrpoConfig) -> Iterator[str]:
    compares = algorithm.baseline != "none" or algorithm.advantage_normalization == "group"
    if algorithm.group_size == 1 and ((compares and not algorithm.advantage) or algorithm.dynamic_sampling):
        yield (
            "algorithm.group_size=1 leaves nothing to compare a reward with. Raise it, or set "
            "algorithm.baseline=none and algorithm.advantage_normalization=batch, without dynamic sampling."
        )
    if algorithm.baseline == "none" and algorithm.advantage_normalization == "group" and not algorithm.advantage:
        yield "algorithm.baseline=none needs algorithm.advantage_normalization=batch or none."
    if algorithm.baseline == "none" and algorithm.combine_rewards == "gdpo":
        yield "algorithm.combine_rewards=gdpo compares rewards within a group. Set algorithm.baseline=mean."
    if algorithm.minibatches > (episodes := algorithm.prompts_per_step * algorithm.group_size):
        yield f"algorithm.minibatches={algorithm.minibatches} is more than the {episodes} episodes of a step. Lower it."
    if algorithm.loss not in LOSSES and not algorithm.has_plugin_loss:
        yield (
            f"algorithm.loss={algorithm.loss} is not a choice. {suggest(algorithm.loss, LOSSES)} For a function of "
            "your own, such as `sapo` in ./losses.py, write losses.sapo."
        )
    if algorithm.loss == "gspo" and algorithm.loss_normalization != "sequence":
        yield "algorithm.loss=gspo has one ratio for each sequence. Set algorithm.loss_normalization=sequence."
    if algorithm.loss == "gspo" and algorithm.effective_importance_correction == "sequence_mask":
        yield "algorithm.importance_correction=sequence_mask needs token ratios. With gspo, use tis or icepop."
    if algorithm.dual_clip and (algorithm.loss in ("cispo", "reinforce") or algorithm.has_plugin_loss):
        yield f"algorithm.dual_clip does not apply to algorithm.loss={algorithm.loss}. Set it to null."
    low, high = algorithm.importance_bounds
    if not low <= 1 <= high:
        yield f"algorithm.importance_min and importance_max are {low} and {high}. Choose bounds on either side of 1."
    if algorithm.effective_importance_correction == "none" and algorithm.max_staleness:
        yield "algorithm.max_staleness above 0 trains on samples of older weights. Set algorithm.importance_correction."
    elif algorithm.effective_importance_correction == "none" and (
        algorithm.importance_min,
        algorithm.importance_max,
    ) != (None, None):
        yield "algorithm.importance_min and importance_max need algorithm.importance_correction. Set it, such as tis."
    for name in ("reward_source_range", "reward_target_range"):
        if (bounds := getattr(algorithm, name)) and bounds[0] >= bounds[1]:
            yield f"algorithm.{name}={bounds} is empty. Write it as [low, high]."
