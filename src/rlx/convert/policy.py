"""This module translates the model, the optimizer and the training backend, from whichever backend block is enabled."""

from rlx.convert import experts
from rlx.convert.recipe import Recipe
from rlx.convert.source import Source

_MEGATRON, _DTENSOR = "policy.megatron_cfg", "policy.dtensor_cfg"
_KWARGS = "policy.optimizer.kwargs"


def translate(source: Source, recipe: Recipe) -> None:
    _model(source, recipe)
    is_megatron = source.take(f"{_MEGATRON}.enabled", False)
    if is_megatron == source.take(f"{_DTENSOR}.enabled", False):
        recipe.missing.append(f"One backend: exactly one of {_MEGATRON}.enabled and {_DTENSOR}.enabled must be true.")
    block, idle = (_MEGATRON, _DTENSOR) if is_megatron else (_DTENSOR, _MEGATRON)
    source.take(idle)
    if is_megatron:
        _megatron_optimizer(source, recipe)
    else:
        _torch_optimizer(source, recipe)
    has_lora = _lora(source, recipe, f"{block}.peft" if is_megatron else f"{block}.lora_cfg")

    tensor_key = "tensor_model_parallel_size" if is_megatron else "tensor_parallel_size"
    tensor = source.take(f"{block}.{tensor_key}", 1)
    recipe.set(
        "policy",
        tensor_parallel=tensor,
        sequence_parallel=source.take(f"{block}.sequence_parallel", False) and tensor > 1,
        context_parallel=source.take(f"{block}.context_parallel_size", 1),
        activation_checkpointing=source.take(f"{block}.activation_checkpointing", False) or None,
        cpu_offload=source.take(f"{_DTENSOR}.cpu_offload", False) and not is_megatron,
    )
    for packing in ("policy.dynamic_batching", "policy.sequence_packing"):
        if source.peek(f"{packing}.enabled"):
            recipe.set("policy", micro_batch_tokens=source.take(f"{packing}.train_mb_tokens"))
    if experts.is_nemotron_h(recipe) and (is_megatron or tensor > 1):
        reason = "rlx trains Nemotron-H under policy=fsdp, without tensor or pipeline parallelism."
        key = f"{block}.{'enabled' if is_megatron else tensor_key}"
        recipe.leave(key, source.peek(key), reason)
        recipe.set("policy", tensor_parallel=1, sequence_parallel=False)
    elif is_megatron and has_lora:
        recipe.leave(f"{block}.enabled", True, "rlx trains LoRA under policy=fsdp, without pipeline parallelism.")
    elif is_megatron:
        _megatron(source, recipe)
    experts.translate(source, recipe)


def _model(source: Source, recipe: Recipe) -> None:
    name, tokenizer = source.take("policy.model_name", "???"), source.take("policy.tokenizer.name")
    template, precision = source.take("policy.tokenizer.chat_template"), source.take("policy.precision", "bfloat16")
    if precision not in ("bfloat16", "float32"):
        recipe.leave("policy.precision", precision, "rlx computes in bfloat16 or float32.")
    if "chat_template" in source.peek("policy.tokenizer", {}) and template is None:
        template = "{% for message in messages %}{{ message.content }}{% endfor %}"  # what an explicit null means there
    recipe.set(
        "model",
        name=name,
        tokenizer=None if tokenizer == name else tokenizer,
        dtype="float32" if precision == "float32" else "auto",
        max_seq_len=source.take("policy.max_total_sequence_length"),
        chat_template=None if template in ("default", f"{name}/chat_template.jinja") else template,
        chat_template_kwargs=source.take("policy.tokenizer.chat_template_kwargs", {}),
        config_overrides=source.take("policy.hf_config_overrides", {}),
    )
    if source.take("policy.is_vlm"):
        recipe.missing.append("Images, audio and video (policy.is_vlm): rlx trains on text only.")
    if source.take("policy.quant_cfg"):
        recipe.missing.append(
            "Quantisation-aware training (policy.quant_cfg). To train plainly, override it with null."
        )


def _lora(source: Source, recipe: Recipe, block: str) -> bool:
    if not source.take(f"{block}.enabled"):
        return False
    names = [name.strip("*.") for name in source.take(f"{block}.target_modules", [])]
    fused = {"linear_qkv": "q k v", "linear_proj": "o", "linear_fc1": "gate up", "linear_fc2": "down"}
    targets = []
    for name in names:
        targets += [f"{part}_proj" for part in fused[name].split()] if name in fused else [name]
    recipe.set("model.lora", rank=source.take(f"{block}.dim", 8), alpha=source.take(f"{block}.alpha"), targets=targets)
    start = source.take(f"{block}.lora_A_init", source.take(f"{block}.lora_A_init_method", "xavier"))
    recipe.differences.append(f"LoRA's first matrix starts as peft draws it (Kaiming), where NeMo-RL's is {start}.")
    return True


def _megatron(source: Source, recipe: Recipe) -> None:
    recipe.choices["policy"] = "megatron"
    stages = source.take(f"{_MEGATRON}.pipeline_model_parallel_size", 1)
    recipe.set("policy", pipeline_parallel=stages)
    for end in ("first", "last"):
        layers = source.take(f"{_MEGATRON}.num_layers_in_{end}_pipeline_stage")
        recipe.set("policy", **{f"{end}_stage_layers": layers if stages > 1 else None})
    options = {
        name: source.take(f"{_MEGATRON}.{name}") for name in ("moe_flex_dispatcher_backend", "recompute_modules")
    }
    for name, usual in (("moe_token_dispatcher_type", "alltoall"), ("recompute_granularity", "full")):
        options[name] = None if (value := source.take(f"{_MEGATRON}.{name}")) == usual else value
    if source.take(f"{_MEGATRON}.fp8_cfg.enabled"):
        options |= {name: source.take(f"{_MEGATRON}.fp8_cfg.{name}") for name in ("fp8", "fp8_recipe")}
    recipe.set("policy.backend_args.megatron", **options)


def _megatron_optimizer(source: Source, recipe: Recipe) -> None:
    for idle in ("policy.optimizer", "policy.scheduler", "policy.max_grad_norm"):
        source.take(idle)
    optimizer, scheduler = f"{_MEGATRON}.optimizer", f"{_MEGATRON}.scheduler"
    if (kind := source.take(f"{optimizer}.optimizer", "adam")) != "adam":
        recipe.missing.append(f"The optimizer {kind}: policy=megatron has AdamW only, and policy=fsdp takes any.")
    lr, least = source.take(f"{optimizer}.lr"), source.take(f"{optimizer}.min_lr", 0)
    decay = source.take(f"{optimizer}.weight_decay", 0.01)
    recipe.set(
        "optim",
        lr=lr,
        beta1=source.take(f"{optimizer}.adam_beta1", 0.9),
        beta2=source.take(f"{optimizer}.adam_beta2", 0.999),
        eps=source.take(f"{optimizer}.adam_eps", 1e-8),
        weight_decay=source.take(f"{scheduler}.end_weight_decay", decay),
        max_grad_norm=source.take(f"{optimizer}.clip_grad", source.peek("policy.max_grad_norm")) or None,
        warmup_steps=source.take(f"{scheduler}.lr_warmup_iters", 0),
    )
    if (first := source.take(f"{scheduler}.start_weight_decay", decay)) != recipe.values["optim.weight_decay"]:
        recipe.leave(f"{scheduler}.start_weight_decay", first, "rlx's weight decay is constant.")
    style, length = source.take(f"{scheduler}.lr_decay_style", "constant"), source.take(f"{scheduler}.lr_decay_iters")
    if style in ("linear", "cosine"):
        _decay(recipe, style, least / lr, length)
    elif style != "constant":
        recipe.leave(f"{scheduler}.lr_decay_style", style, "rlx's schedules are constant, linear and cosine.")
    _note_warmup(recipe, source.take(f"{scheduler}.lr_warmup_init", 0))


def _torch_optimizer(source: Source, recipe: Recipe) -> None:
    name, lr = source.take("policy.optimizer.name", "AdamW"), source.take(f"{_KWARGS}.lr", 1e-3)
    is_adamw = name.endswith(("AdamW", "FusedAdam"))
    usual_decay = 0.01 if is_adamw else 0.1 if name == "torch.optim.Muon" else 0.0
    recipe.set(
        "optim",
        lr=lr,
        weight_decay=source.take(f"{_KWARGS}.weight_decay", usual_decay),
        max_grad_norm=source.take("policy.max_grad_norm") or None,
    )
    if is_adamw:
        beta1, beta2 = source.take(f"{_KWARGS}.betas", (0.9, 0.999))
        recipe.set("optim", beta1=beta1, beta2=beta2, eps=source.take(f"{_KWARGS}.eps", 1e-8))
        recipe.set("optim", amsgrad=source.take(f"{_KWARGS}.amsgrad") or None)
    else:
        _other_optimizer(source, recipe, name)
    if recipe.values["optim.weight_decay"]:  # NeMo-RL gives torch's optimizer all parameters as one group
        recipe.set("optim", decay_norms=True)
    stages = source.take("policy.scheduler", [])
    stages = stages if isinstance(stages, list) else [stages]
    for stage in (stage for stage in stages if "name" in stage):
        name = stage["name"].rpartition(".")[2]
        kwargs = stage.get("kwargs", {})
        start, end = kwargs.get("start_factor", 1 / 3), kwargs.get("end_factor", 1.0)
        if name == "LinearLR" and start < end == 1:
            recipe.set("optim", warmup_steps=kwargs.get("total_iters", 5))
            _note_warmup(recipe, start * lr)
        elif name == "LinearLR" and end < start == 1:
            _decay(recipe, "linear", end, kwargs.get("total_iters"))
        elif name == "CosineAnnealingLR":
            _decay(recipe, "cosine", kwargs.get("eta_min", 0) / lr, kwargs.get("T_max"))
        elif kwargs.get("factor") != 1 and not start == end == 1:
            recipe.leave("policy.scheduler", name, "rlx's schedules are a warm-up, then constant, linear or cosine.")
    for ends in (stage["milestones"] for stage in stages if stage.get("milestones")):
        if ends != [recipe.values.get("optim.warmup_steps")]:
            recipe.leave("policy.scheduler.milestones", ends, "rlx's schedule changes only where its warm-up ends.")


def _other_optimizer(source: Source, recipe: Recipe, name: str) -> None:
    """Its arguments keep their names. `foreach` and `fused` only choose a kernel, and are left to torch."""
    if not source.has(f"{_KWARGS}.lr"):
        recipe.missing.append(f"The learning rate of {name}. Give it in {_KWARGS}.lr.")
    names = [key for key in source.peek(_KWARGS, {}) if key not in ("lr", "weight_decay", "foreach", "fused")]
    arguments = {key: value for key in names if (value := source.take(f"{_KWARGS}.{key}")) is not None}
    if len(arguments.get("betas", ())) == 2:
        arguments["beta1"], arguments["beta2"] = arguments.pop("betas")
    recipe.set("optim", _target_=name, **arguments)
    recipe.explicit.update(f"optim.{key}" for key in arguments)


def _decay(recipe: Recipe, style: str, floor: float, length: int | None) -> None:
    recipe.set("optim", schedule=style, min_lr_ratio=round(floor, 6))
    if length:
        recipe.differences.append(f"The learning rate decays until run.steps, where NeMo-RL's takes {length} steps.")


def _note_warmup(recipe: Recipe, first: float) -> None:
    if steps := recipe.values["optim.warmup_steps"]:
        recipe.differences.append(
            f"The warm-up starts at 1/{steps} of the learning rate, where NeMo-RL's is at {first:g}."
        )
