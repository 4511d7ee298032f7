"""This module checks what no single key can show: impossible combinations, and things that are not there."""

import importlib.util
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlx.config.algorithm_rules import algorithm_problems, reward_problems
from rlx.config.algorithms import GrpoConfig
from rlx.config.checkpoint_patterns import is_pattern, pattern_problems
from rlx.config.clusters import ClusterConfig, RayConfig
from rlx.config.diffusion import diffusion_problems
from rlx.config.engine_options import check_engine_options, check_route_options
from rlx.config.engines import MAX_KEPT_TOKENS, GenerationConfig
from rlx.config.layout import check_colocated_deltas, check_ranks, plan_layout
from rlx.config.memory.dry_run import memory_report
from rlx.config.memory.estimate import models_on_ranks
from rlx.config.memory.lookup import read_config
from rlx.config.metrics import is_of_validation_answers, may_be_named_by_user, metrics_of
from rlx.config.optimizers import optimizer_problems
from rlx.config.paths import (
    folder_problems,
    is_exported_first,
    kept_start_model,
    missing_path,
    model_problems,
    was_evaluated,
)
from rlx.config.policies import AutomodelConfig, PolicyConfig
from rlx.config.prompt_template import parse_template
from rlx.config.quantization import quantization_problem
from rlx.config.router_replay import replay_problems
from rlx.config.routers import balancing_problems
from rlx.config.schema import LOGGERS, Config
from rlx.config.sections import STEPS_FROM_EPOCHS
from rlx.config.slurm import slurm_problems
from rlx.errors import UserError, suggest


def problems(config: Config) -> list[str]:
    """List what is wrong.

    The slow checks come last, and so does memory: an estimate for a config with mistakes would mislead.
    """
    if found := list(_mistakes(config)):
        return found
    if config.needs_engines and (config.dry_run or config.cluster.submit):  # otherwise the engine soon tells
        found += check_engine_options(config.generation).problems
        if config.replays_routes:
            found += check_route_options(config.generation).problems
    if config.cluster.gpu_memory_gb:
        found += memory_report(config).problems
    return found


def _mistakes(config: Config) -> Iterator[str]:
    sampling = (_sampling, _engine, reward_problems) if config.needs_engines else ()
    for rule in (_model, _data, *sampling, _policy, _layout, _logging, algorithm_problems, diffusion_problems):
        yield from rule(config)
    yield from replay_problems(config)
    yield from balancing_problems(config)
    yield from _quantization(config)
    yield from optimizer_problems(config)
    if config.optim.min_lr_ratio and config.optim.schedule == "constant":
        yield "optim.min_lr_ratio needs a decay. Set optim.schedule to linear or cosine."


def _model(config: Config) -> Iterator[str]:
    model, may_come = config.model, bool(config.cluster.after)
    may_be_gone = kept_start_model(model.name, config.run.dir) or was_evaluated(model.name, config.run.dir)
    if is_pattern(model.name):
        yield from pattern_problems(config)
    elif not is_exported_first(model.name) and not may_be_gone:
        yield from model_problems("model.name", model.name, may_come=may_come)
    if model.revision and Path(model.name).exists():
        yield f"model.revision is for a model on the hub, and {model.name} is a folder. Remove it."
    yield from folder_problems("model.tokenizer", model.tokenizer, may_come=may_come)
    if model.chat_template and "{" not in model.chat_template and not Path(model.chat_template).is_file():
        yield missing_path("model.chat_template", model.chat_template)
    if not model.lora.rank and (model.lora.alpha or model.lora.targets):
        yield "model.lora.alpha and model.lora.targets need LoRA to be on. Set model.lora.rank, such as 16."
    if config.needs_engines and model.max_seq_len and config.generation.max_new_tokens >= model.max_seq_len:
        yield (
            f"generation.max_new_tokens={config.generation.max_new_tokens} leaves no room for a prompt within "
            f"model.max_seq_len={model.max_seq_len}. Lower the first or raise the second."
        )


def _data(config: Config) -> Iterator[str]:
    data = config.data
    sources = {f"data.sources.{name}": source for name, source in data.sources.items()}
    for key, rows in {"data": data, **sources}.items():
        if rows.validation and rows.validation_fraction:
            yield f"{key}.validation and validation_fraction are both set. Set the first to null or the second to 0."
        pieces = parse_template(rows.prompt_template or "", with_columns=data.template_columns)
        if rows.prompt_template is not None and all(isinstance(piece, str) for piece in pieces):
            yield f"{key}.prompt_template has no {{prompt}} or {{column}} in it. Put one where the row's text goes."
        if (rows.chosen_key or rows.rejected_key) and not getattr(config.algorithm, "pairs", False):
            yield f"{key}.chosen_key and rejected_key are for algorithm=dpo and rm. Remove them, or set answer_key."
    for name, source in data.sources.items():
        if not source.weight and (source.train or not source.validation):
            yield f"data.sources.{name}.weight=0 is for a source with validation and no train. Raise it, or remove it."
    if (data.train or data.validation) and any(rows.train or not rows.validation for rows in data.sources.values()):
        yield (
            "data.sources takes the place of data.train and data.validation, unless its sources only validate. "
            "Set those to null, or move them there."
        )


def _sampling(config: Config) -> Iterator[str]:
    generation, validation = config.generation, config.validation
    if config.replays_kept_sets:
        yield from _truncation(config)
    if generation.thinking_budget and generation.thinking_budget >= generation.max_new_tokens:
        yield (
            f"generation.thinking_budget={generation.thinking_budget} leaves no room for an answer within "
            f"generation.max_new_tokens={generation.max_new_tokens}. Lower the first or raise the second."
        )
    if generation.thinking_budget and config.model.masked:
        yield "generation.thinking_budget needs a model that writes token by token, and this one is masked. Remove it."
    if "" in generation.stop:
        yield "generation.stop holds an empty string, which would end every answer at once. Remove it."
    if not validation.temperature and (validation.samples_per_prompt > 1 or validation.top_p < 1 or validation.top_k):
        yield "validation.samples_per_prompt, top_p and top_k need sampling. Set validation.temperature above 0."


def _truncation(config: Config) -> Iterator[str]:
    generation, keys = config.generation, "generation.top_p and top_k"
    if not generation.returns_kept_sets:
        yield (
            f"{keys} need the tokens that the sampler kept, and generation={generation.name} does not return them. "
            "Remove those keys, or choose generation=vllm, sglang or torch."
        )
    if config.model.masked:
        yield f"{keys} are for causal models: a masked model's sampler does not return the tokens it kept. Remove them."
    if generation.top_k == 1:
        yield "generation.top_k=1 leaves the sampler no choice, and so the policy no gradient. Raise it."
    if (generation.top_k or 0) > MAX_KEPT_TOKENS:
        yield (
            f"generation.top_k={generation.top_k} is above the limit of {MAX_KEPT_TOKENS}, since each sampled token "
            "carries the ids that it was drawn from. Lower it."
        )
    algorithm = config.algorithm
    if isinstance(algorithm, GrpoConfig) and algorithm.kl_coef:
        # In the loss, k1 has a gradient even at the reference, which cancels only over the whole vocabulary. In the
        # reward, k2 and k3 punish a token for being too rare as well, and so make it rarer.
        place, sound = ("reward", ["k1"]) if algorithm.kl_in_reward else ("loss", ["k3", "k2"])
        if algorithm.kl_estimator not in sound:
            yield (
                f"Under {keys}, algorithm.kl_estimator={algorithm.kl_estimator} in the {place} can push the policy "
                f"away from the reference. Set algorithm.kl_estimator={sound[0]}."
            )


def _quantization(config: Config) -> Iterator[str]:
    """An external engine that only evaluates a model reads whatever formats it knows."""
    models = [held.model for held in models_on_ranks(config)]
    if config.generation._target_ == GenerationConfig._target_:
        models.append(config.model)
    found = (quantization_problem(model.name, read_config(model) or {}) for model in models)
    yield from dict.fromkeys(problem for problem in found if problem)


def _policy(config: Config) -> Iterator[str]:
    policy, defaults = config.policy, PolicyConfig()
    for name in policy.lacks:
        if getattr(policy, name) != getattr(defaults, name):
            other = "megatron" if name in defaults.lacks else "fsdp"
            yield f"policy={policy.name} has no policy.{name}. Remove it, or choose policy={other}."
    if policy.pipeline_parallel == 1 and (policy.first_stage_layers or policy.last_stage_layers):
        yield "policy.first_stage_layers and last_stage_layers need a pipeline. Raise policy.pipeline_parallel."
    if config.model.lora.rank and not policy.has_lora:
        yield f"policy={policy.name} trains all weights. For model.lora, choose policy=fsdp."
    for name, options in policy.backend_args.items():
        if name not in defaults.backend_args or not isinstance(options, dict | None):
            yield f"policy.backend_args.{name} is no backend's section. Put options under megatron or automodel."
    # A model whose config is not at hand is checked when the run starts.
    has_scalar_model = any(held.kind == "scalar" for held in models_on_ranks(config))
    if policy.package or policy.ranks_per_batch > 1 or policy.expert_parallel > 1 or has_scalar_model:
        yield from dict.fromkeys(_layout_errors(config))
    if policy.expert_parallel > 1:
        yield from _expert_parallel(config)
    if isinstance(policy, AutomodelConfig) and isinstance(policy.backend_options, dict):
        yield from policy.option_errors()


def _expert_parallel(config: Config) -> Iterator[str]:
    policy = config.policy
    if policy.tensor_parallel > 1 and policy.name != "megatron":
        yield (
            f"policy={policy.name} takes policy.expert_parallel or policy.tensor_parallel, and not both. Set one to 1, "
            "or choose policy=megatron. policy.context_parallel goes with either."
        )
    if policy.shard_size and policy.shard_size % policy.expert_parallel:
        yield (
            f"policy.expert_parallel={policy.expert_parallel} does not divide policy.shard_size={policy.shard_size}, "
            "the ranks that hold one copy of the weights. Change either."
        )
    model = read_config(config.model) if config.algorithm.trains else None
    if model and (error := policy.unused_experts_error(model | (model.get("text_config") or {}))):
        yield error


def _layout_errors(config: Config) -> Iterator[str]:
    for number, held in enumerate(models_on_ranks(config)):
        if model := read_config(held.model):
            backend = config.backend_config(is_policy=number == 0 and held.trained)
            for error in backend.layout_errors(model | (model.get("text_config") or {}), held.kind):
                yield f"{held.model.name}: {error}"


def _engine(config: Config) -> Iterator[str]:
    generation, engines = config.generation, GenerationConfig().engine_args
    if generation.python and not shutil.which(generation.python):
        yield f"generation.python: {generation.python} is not a program. Name a virtualenv's bin/python."
    if generation._target_ == GenerationConfig._target_ and generation.tensor_parallel > 1:
        yield "generation=torch runs on one device. For generation.tensor_parallel, choose vllm, sglang or trtllm."
    if generation.expert_parallel and generation.tensor_parallel == 1:
        yield "generation.expert_parallel divides experts over the devices of generation.tensor_parallel. Raise that."
    if max(generation.temperature, config.validation.temperature) > generation.max_temperature:
        yield f"generation={generation.name} takes temperatures up to {generation.max_temperature:g}. Lower them."
    own = generation.engine_options if isinstance(generation.engine_options, dict) else {}
    if generation.name == "sglang" and own.get("quantization") and not own.get("load_format"):
        yield "To update quantised weights, SGLang needs generation.engine_args.sglang.load_format=flash_rl."
    for name, options in generation.engine_args.items():
        if name not in engines or not isinstance(options, dict | None):
            yield f"generation.engine_args.{name} is no engine's section. Put options under: {', '.join(engines)}."
        elif name == generation.name:
            for option in (options or {}).keys() & generation.set_by.keys():
                yield f"generation.engine_args.{name}.{option} is rlx's to set. Use {generation.set_by[option]}."


def _layout(config: Config) -> Iterator[str]:
    cluster, policy = config.cluster, config.policy
    if cluster._target_ == ClusterConfig._target_ and (cluster.nodes > 1 or cluster.address):
        yield "cluster.nodes above 1 and cluster.address need more than this machine. Choose cluster=ray or slurm."
    needs_ray = cluster._target_ == RayConfig._target_ or (cluster.submit and cluster.nodes > 1 and not cluster.image)
    if needs_ray and not importlib.util.find_spec("ray"):
        yield "This cluster needs Ray, which is not installed. Run `make install EXTRAS=ray`, or pip install ray."
    elif (config.rollout.workers or 1) > 1 and not cluster.image and not importlib.util.find_spec("ray"):
        yield "rollout.workers above 1 needs Ray. Run `make install EXTRAS=ray`, or pip install ray."
    if cluster.submit:
        yield from slurm_problems(cluster)
    if cluster._target_ == RayConfig._target_:
        if cluster.nodes > 1 and not cluster.address and not config.dry_run:
            yield f"cluster.nodes={cluster.nodes} needs a Ray that spans them. Give its HOST:PORT in cluster.address."
        if cluster.address and not re.fullmatch(r"auto|[\w.-]+:\d{1,5}", cluster.address):
            yield f"cluster.address={cluster.address} is not HOST:PORT or auto. Give what `ray start --head` printed."
    if policy.sequence_parallel and policy.tensor_parallel == 1:
        yield "policy.sequence_parallel splits activations over the ranks of policy.tensor_parallel. Raise that."
    try:
        check_colocated_deltas(config, cluster.colocate)
        if cluster.gpus_per_node is not None:
            plan_layout(config, cluster.gpus_per_node)
        elif policy.workers:
            check_ranks(config, policy.workers)
    except UserError as error:
        yield str(error)
    if config.cluster.time is not None and not config.cluster.seconds:
        yield f"cluster.time={config.cluster.time} is not a time limit. Write MINUTES, HH:MM:SS or DAYS-HH:MM:SS."


def _logging(config: Config) -> Iterator[str]:
    metric, known = str(config.checkpoint.metric), metrics_of(config)
    if is_of_validation_answers(metric) and not config.needs_engines:
        yield f"checkpoint.metric={metric} needs sampled answers. Under sft or dpo, set validation.by_reward=true."
    elif metric not in known and not may_be_named_by_user(config, metric):
        yield f"checkpoint.metric={metric} is not a metric of this algorithm. {suggest(metric, known)}"
    if metric.startswith("val/") and metric != config.algorithm.primary_metric and not config.data.validates:
        yield f"checkpoint.metric={metric} needs validation. Set data.validation, or rank by a train/ metric."
    if metric == "train/kl" and not getattr(config.algorithm, "kl_coef", 0):
        yield "checkpoint.metric=train/kl is measured only with a reference. Set algorithm.kl_coef, or another metric."
    stops_early = config.algorithm.trains and (config.run.stop_at is not None or config.run.patience)
    if stops_early and metric == config.algorithm.primary_metric and not config.data.validates:
        yield f"run.stop_at and run.patience follow {metric}. Set data.validation, or another checkpoint.metric."
    if config.run.steps != STEPS_FROM_EPOCHS:
        yield from config.run.length_problems()
    for name in config.logger:
        if name in LOGGERS and not importlib.util.find_spec(name):
            packages = "mlflow-skinny alembic sqlalchemy" if name == "mlflow" else name
            yield f"logger={name} needs a package that is not installed. Run: pip install {packages}"
    if "mlflow" in config.logger and config.cluster.submit:
        uri = getattr(config.logger["mlflow"], "tracking_uri", None) or os.environ.get("MLFLOW_TRACKING_URI", "")
        if re.match(r"sqlite:///[^/]", uri):
            yield (
                f"MLflow's store {uri} would lie in the job's copy of the working directory. Give its absolute path, "
                "as in sqlite:////home/me/mlflow.db."
            )
