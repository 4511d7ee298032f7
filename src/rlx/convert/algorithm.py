"""This module translates advantages, the loss, reward shaping and staleness."""

import math

from rlx.convert.recipe import Recipe
from rlx.convert.source import Source

_CORRECTIONS = {"tis": "tis", "icepop": "icepop", "seq-mask-tis": "sequence_mask"}
_UNBOUNDED = 1e9


def translate(source: Source, recipe: Recipe) -> None:
    prompts, size = source.take("grpo.num_prompts_per_step", 32), source.take("grpo.num_generations_per_prompt", 16)
    parts = max(prompts * size // source.take("policy.train_global_batch_size", prompts * size), 1)
    recipe.set("algorithm", prompts_per_step=prompts, group_size=size, minibatches=parts)
    if parts > 1 and recipe.values.get("optim.warmup_steps"):
        recipe.differences.append("The learning rate moves with every optimizer step, and NeMo-RL's once a batch.")
    for part in (_advantages, _clamps, _loss, _staleness, _correction, _shaping):
        part(source, recipe)


def _advantages(source: Source, recipe: Recipe) -> None:
    prefix = "grpo.adv_estimator"
    name, minus = source.take(f"{prefix}.name", "grpo"), source.take(f"{prefix}.minus_baseline", True)
    normalize, leave_out = (_estimator_key(source, key) for key in ("normalize_rewards", "use_leave_one_out_baseline"))
    if name == "opd":
        _distillation(source, recipe)
    elif name == "reinforce_plus_plus":
        recipe.set("algorithm", baseline="mean" if minus else "none", advantage_normalization="batch")
    elif name in ("grpo", "gdpo"):
        if name == "gdpo":
            recipe.set("algorithm", combine_rewards="gdpo")
            recipe.set("rewards", env={"weight": 0.0}, components={"weight": 1.0})
        recipe.set(
            "algorithm",
            baseline="leave_one_out" if leave_out else "mean",
            advantage_normalization="group" if normalize else "none",
        )
        if leave_out and normalize:
            recipe.differences.append(
                "An advantage is divided by its whole group's deviation. NeMo-RL leaves the sample out of that too, "
                "and so does not scale a lone success."
            )
    else:
        recipe.missing.append(f"The advantage estimator {name}. Convert with grpo, and set algorithm.advantage.")


def _clamps(source: Source, recipe: Recipe) -> None:
    for name in ("advantage_clip_low", "advantage_clip_high"):
        if (bound := source.take(f"grpo.{name}")) is None:
            continue
        if recipe.choices["algorithm"] == "distill":
            recipe.leave(f"grpo.{name}", bound, "rlx clamps the advantages from rewards, and not a teacher's signal.")
        else:
            recipe.set("algorithm", **{name: bound})


def _estimator_key(source: Source, name: str) -> bool:
    """NeMo-RL 0.5 and NeMo-Skills have the key under `grpo`. Once there is an estimator's block, only that is read."""
    older, newer = source.take(f"grpo.{name}", True), source.take(f"grpo.adv_estimator.{name}", True)
    return newer if source.has("grpo.adv_estimator") else older


def _distillation(source: Source, recipe: Recipe) -> None:
    recipe.choices["algorithm"] = "distill"
    prefix = "on_policy_distillation"
    teachers = dict(source.take(f"{prefix}.teacher_model_by_agent_name", {}))
    default = teachers.pop(source.take(f"{prefix}.default_teacher_alias", ""), None)
    weight = source.take(f"{prefix}.orm_advantage_weight", 0.0)
    if not source.take(f"{prefix}.use_orm_advantage", False):
        weight = 0.0
    others = {agent: model for agent, model in teachers.items() if model != default}
    recipe.set("algorithm", teacher=default, teachers=others, reward_weight=weight)
    if weight:
        recipe.set("algorithm", baseline="mean", advantage_normalization="group")


def _loss(source: Source, recipe: Recipe) -> None:
    switches = {"cispo": "use_cispo", "reinforce": "disable_ppo_ratio", "gspo": "sequence_level_importance_ratios"}
    switched_on = [kind for kind, key in switches.items() if source.take(f"loss_fn.{key}")]
    kind = switched_on[0] if switched_on else "clipped"
    by_token = source.take("loss_fn.token_level_loss", True) and kind != "gspo"
    recipe.set("algorithm", loss=kind, loss_normalization="token" if by_token else "sequence")
    low = source.take("loss_fn.ratio_clip_min", 0.2)
    high = source.take("loss_fn.ratio_clip_max", 0.2)
    dual = source.take("loss_fn.ratio_clip_c")
    if kind != "reinforce":
        recipe.set("algorithm", clip_low=min(low, 1.0), clip_high=high, dual_clip=None if kind == "cispo" else dual)
    if source.take("loss_fn.force_on_policy_ratio") and recipe.values["algorithm.minibatches"] > 1:
        recipe.leave("loss_fn.force_on_policy_ratio", True, "the ratio is 1 only with one optimizer step a batch.")

    coefficient = source.take("loss_fn.reference_policy_kl_penalty", 0.01)
    estimator = source.take("loss_fn.reference_policy_kl_type", "k3")
    in_reward = source.take("loss_fn.use_kl_in_reward")
    clamps = [source.take(f"loss_fn.kl_{end}_clamp_value") for end in ("input", "output")]
    on_policy = source.take("loss_fn.use_on_policy_kl_approximation")
    if not coefficient:
        return
    if in_reward and recipe.values.get("algorithm.advantage_normalization") != "batch":
        recipe.leave("loss_fn.use_kl_in_reward", True, "with this estimator NeMo-RL then applies no KL, nor does this.")
        return
    recipe.set("algorithm", kl_coef=coefficient, kl_estimator=estimator, kl_in_reward=bool(in_reward))
    if clamps != [20, 10] and "kl_input_clamp_value" in source.peek("loss_fn", {}):
        recipe.differences.append(f"The KL's log-ratio and estimate are clamped to 20 and 10, instead of to {clamps}.")
    if on_policy:
        recipe.differences.append("The KL term is not weighted by the ratio of trainer to sampler.")


def _staleness(source: Source, recipe: Recipe) -> None:
    prefix = "grpo.async_grpo"
    age = 0
    if source.take(f"{prefix}.enabled"):
        age = source.take(f"{prefix}.max_trajectory_age_steps", 1)
        if not source.take(f"{prefix}.in_flight_weight_updates"):
            recipe.differences.append("Weights are updated with requests in flight, where NeMo-RL lets those finish.")
    elif sampler := source.take("async_rl.sampler"):
        age = next((sampler[key] for key in sampler if key.endswith("_versions") and sampler[key] is not None), 1)
        if sampler.get("name") != "in_order":
            recipe.differences.append(
                f"Groups are trained in the data's order, and not as {sampler.get('name')} picks."
            )
    recipe.set("algorithm", max_staleness=age)


def _correction(source: Source, recipe: Recipe) -> None:
    recipe.set("algorithm", seq_logprob_error_threshold=source.take("grpo.seq_logprob_error_threshold"))
    prefix = "loss_fn.truncated_importance_sampling"
    kind, low, high = (source.take(f"{prefix}_{name}") for name in ("type", "ratio_min", "ratio"))
    if source.take("loss_fn.use_importance_sampling_correction"):
        if high and "truncated_importance_sampling_type" not in source.peek("loss_fn"):
            kind = "tis"  # NeMo-RL 0.5 has no types, and truncates whenever it has a ratio
        if high and not kind:
            recipe.leave(f"{prefix}_ratio", high, "without a type, NeMo-RL does not truncate either.")
        correction, bounds = (_CORRECTIONS[kind], (low, high)) if kind else ("tis", (None, _UNBOUNDED))
        recipe.set("algorithm", importance_correction=correction, importance_min=bounds[0], importance_max=bounds[1])
    elif recipe.values["algorithm.max_staleness"]:
        recipe.differences.append("Stale samples get truncated importance weights, which rlx always applies to them.")
    elif recipe.has_quantized_engine():
        recipe.set("algorithm", importance_correction="none")  # as in NeMo-RL, where rlx would choose tis


def _shaping(source: Source, recipe: Recipe) -> None:
    if source.take("grpo.overlong_filtering"):
        recipe.set("algorithm", mask_truncated=True)
        recipe.differences.append("A truncated answer leaves its group's baseline too, where NeMo-RL keeps it in that.")
    rounds, factor = source.take("grpo.dynamic_sampling_max_gen_batches", 10), source.take("grpo.batch_multiplier", 1)
    if source.take("grpo.use_dynamic_sampling"):
        recipe.set("algorithm", dynamic_sampling=True, max_filtered_batches=math.ceil(rounds * factor))
        recipe.differences.append("Dynamic sampling replaces whole groups, one for one, and discards no surplus.")
    if source.take("grpo.reward_scaling.enabled"):
        for name in ("source", "target"):
            ends = [source.take(f"grpo.reward_scaling.{name}_{end}", usual) for end, usual in (("min", 0), ("max", 1))]
            recipe.set("algorithm", **{f"reward_{name}_range": ends})
    prefix = "grpo.reward_shaping"
    limit = recipe.values["generation.max_new_tokens"]
    if not source.take(f"{prefix}.enabled"):
        return
    buffer = source.take(f"{prefix}.overlong_buffer_length", 0)
    max_length = source.take(f"{prefix}.max_response_length", limit)
    reach = min(limit - (max_length - buffer), limit)  # the same start and slope, up to rlx's limit
    penalty = source.take(f"{prefix}.overlong_buffer_penalty", 1.0)
    if (share := source.take(f"{prefix}.stop_properly_penalty_coef")) is not None:
        recipe.leave(
            f"{prefix}.stop_properly_penalty_coef", share, "rlx does not scale the reward of a truncated answer."
        )
    elif buffer and reach > 0:
        recipe.set(
            "algorithm", overlong_fraction=round(reach / limit, 6), overlong_penalty=round(penalty * reach / buffer, 4)
        )
        recipe.differences.append(
            "The overlong penalty holds each answer against the room that it had, and NeMo-RL's the first answer "
            "against max_response_length."
        )
