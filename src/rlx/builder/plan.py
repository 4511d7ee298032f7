"""This module writes the plan that a run prints before it starts. A dry run adds what it could not check."""

from collections.abc import Iterator
from pathlib import Path

from rlx.artifacts.run_folder import RunFolder
from rlx.builder.data_plan import data_entries
from rlx.config.algorithms import GrpoConfig
from rlx.config.engine_options import check_engine_options, check_route_options
from rlx.config.engines import MAX_KEPT_TOKENS, VllmConfig
from rlx.config.experts import count_experts
from rlx.config.layout import plan_layout
from rlx.config.memory.dry_run import memory_report
from rlx.config.memory.lookup import read_config
from rlx.config.memory.shape import ModelShape
from rlx.config.named_models import named_models
from rlx.config.paths import is_hub_id
from rlx.config.policies import AutomodelConfig
from rlx.config.routers import describe_routers
from rlx.config.schema import Config
from rlx.config.secrets import concealed
from rlx.config.sections import STEPS_FROM_EPOCHS
from rlx.data.loading import Data
from rlx.data.mixture import Mixture
from rlx.envs.base import Env
from rlx.text import printable

_LABEL_WIDTH = 12


def plan_text(config: Config, data: Data, env: Env, rollout_workers: int = 0) -> str:
    algorithm = config.algorithm
    gpus = config.cluster.gpus_per_node
    memory = memory_report(config)
    resumed = RunFolder(Path(str(config.run.dir))).checkpoints.newest().step
    lora = f", LoRA of rank {config.model.lora.rank}" if config.model.lora.rank else ""
    revision = f" at {config.model.revision}" if config.model.revision else ""
    answers = f" x {config.group_size} answers of up to {config.generation.max_new_tokens} tokens"
    steps = str(config.run.steps)
    if config.run.steps == STEPS_FROM_EPOCHS:  # a dry run has left the data on the hub
        steps = f"enough for run.epochs={config.run.epochs:g}"
    if config.generation.thinking_budget:
        answers += f", at most {config.generation.thinking_budget} of them for thinking"
    plays = config.needs_engines
    used = {"env": plays, "policy": config.needs_ranks, "generation": plays, "cluster": True}
    entries = {
        "run": f"{config.run.name} in {config.run.dir}" + (f", from step {resumed}" if resumed else ""),
        "model": f"{config.model.name}{revision} (dtype {config.model.dtype}{lora})",
        **data_entries(config, data),
        "steps": f"{steps}, each {algorithm.prompts_per_step} prompts{answers if algorithm.samples else ''}",
        "length": _epochs(config, data),
        "finish": _early_finish(config),
        "callbacks": ", ".join(config.run.callbacks),
        "algorithm": _algorithm(config),
        "routers": describe_routers(config),
        "sampling": _truncation(config),
        "rewards": ", ".join(f"{name} x {reward.weight:g}" for name, reward in config.rewards.items()),
        **{group: getattr(config, group)._target_ for group, is_used in used.items() if is_used},
        **_containers(config),
        "layout": "" if gpus is None else str(plan_layout(config, gpus)),  # otherwise known once the run has its nodes
        "episodes": _episodes(config, rollout_workers),
        "pipeline": _pipeline(config),
        "experts": _experts(config),
        "decoder": _decoder(config),
        "memory": "\n".join(memory.lines),
        "logger": ", ".join(config.logger) or "none",
        "unchecked": "\n".join([*_unchecked(config, data, env), *memory.unchecked]) if config.dry_run else "",
    }
    indent = "\n" + " " * _LABEL_WIDTH
    shown = {label: printable(concealed(text)) for label, text in entries.items() if text}
    return "\n".join(label.ljust(_LABEL_WIDTH) + text.replace("\n", indent) for label, text in shown.items())


def _episodes(config: Config, workers: int) -> str:
    if workers:
        return f"in {workers} rollout worker{'s' if workers > 1 else ''}"
    return (
        "in the driver; rollout.workers would spread them" if config.needs_engines and config.cluster.nodes > 1 else ""
    )


def _pipeline(config: Config) -> str:
    if config.policy.pipeline_parallel == 1 or not config.algorithm.trains:
        return ""
    shape = ModelShape.of(read_config(config.model) or {})
    sizes = config.policy.stage_sizes(shape.layers) if shape else None
    return f"stages of {' + '.join(map(str, sizes))} layers" if sizes else ""


def _experts(config: Config) -> str:
    ranks, model = config.policy.expert_parallel, read_config(config.model) or {}
    if ranks == 1 or not config.algorithm.trains:
        return ""
    experts = count_experts(model | (model.get("text_config") or {}))
    return f"divided over {ranks} ranks" + (f", which keep {experts // ranks} of a layer's each" if experts else "")


def _decoder(config: Config) -> str:
    policy, model = config.policy, read_config(config.model)
    if not isinstance(policy, AutomodelConfig) or not config.algorithm.trains or not model:
        return ""
    if reason := policy.no_decoder_reason((model.get("text_config") or model).get("model_type")):
        return f"transformers' class, and not Automodel's own: {reason}"
    return "Automodel's own, if it passes the check at load"


def _algorithm(config: Config) -> str:
    algorithm = config.algorithm
    parts = [config.algorithm_choice or algorithm.name]
    if algorithm.trains:
        parts.append(f"lr {config.optim.lr:g}")
    if algorithm.trains and not config.optim.is_plain_adamw:
        arguments = ", ".join(f"{name}={value}" for name, value in config.optim.extra_arguments.items())
        parts.append(f"{config.optim._target_}({arguments})")
    if isinstance(algorithm, GrpoConfig):
        parts += [f"{_loss(algorithm)} loss", f"{algorithm.loss_normalization} mean", f"KL {algorithm.kl_coef:g}"]
        parts += [f"staleness {algorithm.max_staleness}"]
        if algorithm.entropy_coef:
            parts.append(f"entropy bonus {algorithm.entropy_coef:g}")
        if config.replays_routes:
            parts.append("the sampler's routes replayed")
        if algorithm.curriculum:
            parts.append("a curriculum by pass rate, from the second epoch on")
        if algorithm.optimizer_steps > 1:
            parts.append(f"{algorithm.optimizer_steps} optimizer steps a batch")
        if algorithm.effective_importance_correction != "none":
            parts.append(f"{algorithm.effective_importance_correction} correction")
        if algorithm.advantage:
            parts.append(f"advantages from {algorithm.advantage}")
        if algorithm.clamps_advantages:
            ends = (algorithm.advantage_clip_low, algorithm.advantage_clip_high)
            low, high = ("any" if end is None else f"{end:g}" for end in ends)
            parts.append(f"advantages clamped to [{low}, {high}]")
        if threshold := algorithm.seq_logprob_error_threshold:
            parts.append(f"episodes dropped above a {algorithm.seq_logprob_error_measure} of {threshold:g}")
    return ", ".join(parts)


def _loss(algorithm: GrpoConfig) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in algorithm.loss_args.items())
    return f"{algorithm.loss}({arguments})" if algorithm.has_plugin_loss and arguments else algorithm.loss


def _truncation(config: Config) -> str:
    generation, validation = config.generation, config.validation
    if not (generation.truncates and isinstance(config.algorithm, GrpoConfig)):
        return ""
    top_p = f"top-p {generation.top_p:g} within " if generation.top_p < 1 else ""
    lines = [f"{top_p}top-k {generation.effective_top_k}; the trainer replays the sampler's kept sets"]
    if isinstance(generation, VllmConfig) and config.data.validates and validation.temperature and not validation.top_k:
        lines.append(f"validation samples within top-k {MAX_KEPT_TOKENS}, since vLLM then needs one for every request")
    return "\n".join(lines)


def _epochs(config: Config, data: Data) -> str:
    """Return how often the run goes through its training data. Each source of a mixture has epochs of its own."""
    if not config.algorithm.trains or not (tasks := data.train):
        return ""

    def times(prompts: float, rows: int) -> str:
        epochs = prompts / rows
        count = f"{epochs:,.0f}" if epochs >= 10 else f"{epochs:.2g}"
        return f"{count} {'epoch' if count == '1' else 'epochs'} of {rows:,} rows"

    prompts = config.run.steps * config.algorithm.prompts_per_step
    if not getattr(config.algorithm, "dynamic_sampling", False):
        more = ""
    elif config.run.epochs:
        more = ", in fewer steps if groups are replaced"
    else:
        more = ", and more for the groups that are replaced"
    if not isinstance(tasks, Mixture):
        return times(prompts, len(tasks)) + more
    sources = zip(tasks.names, tasks.sets, tasks.weights, strict=True)
    shares = [f"{times(prompts * weight / sum(tasks.weights), len(rows))} ({name})" for name, rows, weight in sources]
    return ", ".join(shares) + more


def _early_finish(config: Config) -> str:
    run, metric = config.run, config.checkpoint.metric
    rules = []
    if run.stop_at is not None:
        rules.append(f"once {metric} is {run.stop_at:g} or {'less' if config.checkpoint.mode == 'min' else 'more'}")
    if run.patience:
        rules.append(f"once {metric} has not improved in {run.patience} measurements")
    return ", or ".join(rules) if config.algorithm.trains else ""


def _containers(config: Config) -> dict[str, str]:
    cluster = config.cluster
    if not cluster.submit:
        return {}
    services = []
    for name, service in cluster.service_configs.items():
        image = f", in {service.image}" if service.image else ""
        mounts = f" with {', '.join(service.mounts)}" if service.mounts else ""
        services.append(f"{name} on port {service.port} ({service.where} node){image}{mounts}")
    return {
        "image": f"{cluster.image}, with {cluster.python}" if cluster.image else "none; the job runs on the nodes",
        "mounts": ", ".join(["the working and the run folder", *cluster.mounts]) if cluster.image else "",
        "services": "\n".join(services),
    }


def _unchecked(config: Config, data: Data, env: Env) -> Iterator[str]:
    """Yield what only the hub or the target machine can tell."""
    cluster, policy = config.cluster, config.policy
    for key, name in named_models(config).items():
        if is_hub_id(name):
            yield f"{key}={name}, which is on the hub"
        elif not Path(name).exists() and cluster.after:
            yield f"{key}={name}, which an earlier job has yet to write"
    if RunFolder(Path(str(config.run.dir))).checkpoints.steps() and config.algorithm.trains:
        yield "that the weights of the newest checkpoint match their checksums"
    if data.unread:
        yield "the rows of the data on the hub"
    yield "the chat template, and the lengths of the prompts in tokens"
    if config.algorithm.samples and config.generation.thinking_budget:
        yield "that the model has marks of reasoning, for generation.thinking_budget"
    if config.algorithm.trains and not config.optim.is_plain_adamw and cluster.gpus_per_node is None:
        yield "that the optimizer suits the number of ranks, which depends on the GPUs"
    if config.needs_ranks and policy.package:
        options = f", and takes policy.backend_args.{policy.name}" if policy.backend_options else ""
        yield f"that policy={policy.name} is installed where the run starts{options}"
    if config.needs_engines and config.generation.package:
        yield f"that generation={config.generation.name} is installed where the run starts"
        if option_names := check_engine_options(config.generation).unchecked:
            yield option_names
        if config.replays_routes and (routes := check_route_options(config.generation).unchecked):
            yield routes
    if config.needs_engines:
        yield from env._unchecked()
    for name, reward in config.rewards.items():
        if reward.url:
            yield f"that the judge at rewards.{name}.url answers"
    if cluster.address:
        yield f"that a Ray with these nodes answers at {cluster.address}"
    if cluster.submit:
        yield "that Slurm takes the job, and that its nodes have the host memory"
        images = [cluster.image, *(service.image for service in cluster.service_configs.values())]
        for image in dict.fromkeys(image for image in images if image):
            yield f"the image {image} and its mounts"
