"""This module writes the plan that a run prints before it starts. A dry run adds what it could not check."""

from collections.abc import Iterator
from pathlib import Path

from rlx.artifacts.run_folder import RunFolder
from rlx.builder.data_plan import data_entries
from rlx.config.algorithms import GrpoConfig
from rlx.config.engine_options import check_engine_options
from rlx.config.layout import plan_layout
from rlx.config.memory.dry_run import memory_report
from rlx.config.named_models import named_models
from rlx.config.paths import is_hub_id
from rlx.config.schema import Config
from rlx.config.secrets import concealed
from rlx.data.loading import Data
from rlx.data.mixture import Mixture
from rlx.envs.base import Env
from rlx.text import printable

_LABEL_WIDTH = 12


def plan_text(config: Config, data: Data, env: Env) -> str:
    algorithm = config.algorithm
    gpus = config.cluster.gpus_per_node
    memory = memory_report(config)
    resumed = RunFolder(Path(str(config.run.dir))).checkpoints.newest().step
    lora = f", LoRA of rank {config.model.lora.rank}" if config.model.lora.rank else ""
    revision = f" at {config.model.revision}" if config.model.revision else ""
    answers = f" x {config.group_size} answers of up to {config.generation.max_new_tokens} tokens"
    used = {"env": algorithm.samples, "policy": config.needs_ranks, "generation": algorithm.samples, "cluster": True}
    entries = {
        "run": f"{config.run.name} in {config.run.dir}" + (f", from step {resumed}" if resumed else ""),
        "model": f"{config.model.name}{revision} (dtype {config.model.dtype}{lora})",
        **data_entries(config, data),
        "steps": f"{config.run.steps}, each {algorithm.prompts_per_step} prompts{answers if algorithm.samples else ''}",
        "length": _epochs(config, data),
        "algorithm": _algorithm(config),
        "rewards": ", ".join(f"{name} x {reward.weight:g}" for name, reward in config.rewards.items()),
        **{group: getattr(config, group)._target_ for group, is_used in used.items() if is_used},
        **_containers(config),
        "layout": "" if gpus is None else str(plan_layout(config, gpus)),  # otherwise known once the run has its nodes
        "memory": "\n".join(memory.lines),
        "logger": ", ".join(config.logger) or "none",
        "unchecked": "\n".join([*_unchecked(config, data, env), *memory.unchecked]) if config.dry_run else "",
    }
    indent = "\n" + " " * _LABEL_WIDTH
    shown = {label: printable(concealed(text)) for label, text in entries.items() if text}
    return "\n".join(label.ljust(_LABEL_WIDTH) + text.replace("\n", indent) for label, text in shown.items())


def _algorithm(config: Config) -> str:
    algorithm = config.algorithm
    parts = [config.algorithm_choice or algorithm.name]
    if algorithm.trains:
        parts.append(f"lr {config.optim.lr:g}")
    if isinstance(algorithm, GrpoConfig):
        parts += [f"{algorithm.loss} loss", f"{algorithm.loss_normalization} mean", f"KL {algorithm.kl_coef:g}"]
        parts += [f"staleness {algorithm.max_staleness}"]
        if algorithm.curriculum:
            parts.append("a curriculum by pass rate, from the second epoch on")
        if algorithm.optimizer_steps > 1:
            parts.append(f"{algorithm.optimizer_steps} optimizer steps a batch")
        if algorithm.effective_importance_correction != "none":
            parts.append(f"{algorithm.effective_importance_correction} correction")
    return ", ".join(parts)


def _epochs(config: Config, data: Data) -> str:
    """Return how often the run goes through its training data. Each source of a mixture has epochs of its own."""
    if not config.algorithm.trains or not (tasks := data.train):
        return ""

    def times(prompts: float, rows: int) -> str:
        epochs = prompts / rows
        count = f"{epochs:,.0f}" if epochs >= 10 else f"{epochs:.2g}"
        return f"{count} {'epoch' if count == '1' else 'epochs'} of {rows:,} rows"

    prompts = config.run.steps * config.algorithm.prompts_per_step
    replaces = any(getattr(config.algorithm, name, False) for name in ("dynamic_sampling", "curriculum"))
    more = ", and more for the groups that are replaced" if replaces else ""
    if not isinstance(tasks, Mixture):
        return times(prompts, len(tasks)) + more
    sources = zip(tasks.names, tasks.sets, tasks.weights, strict=True)
    shares = [f"{times(prompts * weight / sum(tasks.weights), len(rows))} ({name})" for name, rows, weight in sources]
    return ", ".join(shares) + more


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
    if config.needs_ranks and policy.package:
        options = f", and takes policy.backend_args.{policy.name}" if policy.backend_options else ""
        yield f"that policy={policy.name} is installed where the run starts{options}"
    if config.algorithm.samples and config.generation.package:
        yield f"that generation={config.generation.name} is installed where the run starts"
        if option_names := check_engine_options(config.generation).unchecked:
            yield option_names
    if config.algorithm.samples:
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
