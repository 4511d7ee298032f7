"""This module translates checkpoints, loggers, and how the cluster is divided."""

import math
from pathlib import PurePosixPath

from rlx.config.engines import GenerationConfig
from rlx.config.schema import GROUPS
from rlx.convert.recipe import Recipe
from rlx.convert.source import VARIABLE, Source

_METRICS: dict[str | None, str | None] = {
    **dict.fromkeys(("val:accuracy", "val_reward", "val:total_reward/mean", None)),
    **dict.fromkeys(("train:reward", "train:total_reward/mean"), "train/reward"),
    "train:loss": "train/loss",
}


def translate(source: Source, recipe: Recipe) -> None:
    recipe.set("run", seed=source.take("grpo.seed", 42))
    for part in (_checkpoints, _early_stop, _loggers, _cluster):
        part(source, recipe)


def _checkpoints(source: Source, recipe: Recipe) -> None:
    prefix = "checkpointing"
    name = PurePosixPath(source.take(f"{prefix}.checkpoint_dir", "")).name
    if name and name != "???" and VARIABLE not in name:  # a fixed folder, so that the same command resumes, as there
        recipe.set("run", dir=f"runs/{name}")
    every, keep = source.take(f"{prefix}.save_period", 10), source.take(f"{prefix}.keep_top_k")
    metric, highest = source.take(f"{prefix}.metric_name"), source.take(f"{prefix}.higher_is_better", True)
    is_unusual = metric and metric in _METRICS and highest == (metric == "train:loss")
    mode = ("max" if highest else "min") if is_unusual else None
    if source.take(f"{prefix}.pretrained_checkpoint.path"):
        recipe.missing.append("Loading Megatron's own checkpoints. Convert that one, and name it in policy.model_name.")
    if not source.take(f"{prefix}.enabled", True):
        recipe.set("checkpoint", every=0)
    else:
        recipe.set("checkpoint", every=every, keep_top_k=keep, metric=_METRICS.get(metric), mode=mode)
        if metric not in _METRICS:
            recipe.leave(f"{prefix}.metric_name", metric, "checkpoints are ranked by val/reward. See docs/metrics.md.")
    if deadline := source.take(f"{prefix}.checkpoint_must_save_by"):
        days, hours, minutes, seconds = map(int, deadline.split(":"))
        recipe.set("cluster", time=f"{24 * days + hours:02}:{minutes:02}:{seconds:02}")


def _early_stop(source: Source, recipe: Recipe) -> None:
    metric, target = (source.take(f"grpo.stop_at_validation_{name}") for name in ("metric", "threshold"))
    if metric is None:
        return
    ranks_by_reward = not recipe.values.get("checkpoint.metric") and not recipe.values.get("checkpoint.mode")
    if metric == "accuracy" and ranks_by_reward and "run.validate_every" in recipe.values:
        recipe.set("run", stop_at=target)
    else:
        reason = "run.stop_at follows checkpoint.metric, so set both. It needs validation for a val/ metric."
        recipe.leave("grpo.stop_at_validation_metric", metric, reason)


def _loggers(source: Source, recipe: Recipe) -> None:
    loggers = [name for name in ("wandb", "tensorboard", "mlflow") if source.take(f"logger.{name}_enabled")]
    if loggers:
        recipe.choices["logger"] = loggers
    if "mlflow" in loggers:
        uri, experiment = (source.take(f"logger.mlflow.{key}") for key in ("tracking_uri", "experiment_name"))
        recipe.set("logger.mlflow", tracking_uri=uri, experiment=experiment)
        recipe.set("run", name=source.take("logger.mlflow.run_name"))
    if "wandb" in loggers:
        recipe.set(
            "logger.wandb", **{key: source.take(f"logger.wandb.{key}") for key in ("project", "entity", "group")}
        )
        recipe.set("run", name=source.take("logger.wandb.name", recipe.values.get("run.name")))


def _cluster(source: Source, recipe: Recipe) -> None:
    nodes, per_node = source.take("cluster.num_nodes", 1), source.take("cluster.gpus_per_node", 1)
    recipe.choices["cluster"] = "slurm" if nodes > 1 else "local"
    recipe.set("cluster", nodes=nodes, gpus_per_node=per_node)
    span = _fit_engine(recipe, nodes, per_node)
    recipe.values["generation.expert_parallel"] &= span > 1
    prefix = "policy.generation.colocated"
    ranks = nodes * per_node
    engine_nodes = source.take(f"{prefix}.resources.num_nodes", 1)
    engine_gpus = source.take(f"{prefix}.resources.gpus_per_node", per_node)
    colocated = source.take(f"{prefix}.enabled", True)
    if colocated == bool(recipe.values["algorithm.max_staleness"]):
        recipe.set("cluster", colocate=colocated)
    if not colocated:
        recipe.set("generation", replicas=max(engine_nodes * engine_gpus // span, 1))
        ranks -= recipe.values["generation.replicas"] * span
    sizes = [recipe.values.get(f"policy.{name}_parallel", 1) for name in ("tensor", "pipeline", "context")]
    fitting = ranks - ranks % math.prod(sizes)
    if 0 < fitting < ranks:  # teachers had nodes of their own
        ranks = fitting
        recipe.set("policy", workers=ranks)
    reason = "rlx also splits each expert by policy.tensor_parallel."
    if recipe.choices["policy"] != "megatron":
        reason = "it must divide the training ranks."
    _fit(recipe, "policy.expert_parallel", max(ranks // (sizes[0] * sizes[1]), 1), reason)


def _fit_engine(recipe: Recipe, nodes: int, per_node: int) -> int:
    """Return the GPUs of one engine, which has a part of a node, or whole nodes."""
    key = "generation.tensor_parallel"
    engine = GROUPS["generation"][recipe.choices["generation"]]
    assert issubclass(engine, GenerationConfig)
    if not engine.spans_nodes:
        return _fit(recipe, key, per_node, f"generation={engine.name} stays within one node.")
    span: int = recipe.values.get(key, 1)
    if span % per_node == 0 and span <= nodes * per_node:
        return span
    return _fit(recipe, key, per_node, "an engine has a part of one node, or whole nodes.")


def _fit(recipe: Recipe, key: str, room: int, reason: str) -> int:
    """Lower a size until it divides the room that there is."""
    size = recipe.values.get(key, 1)
    if (fitting := math.gcd(size, room)) != size:
        recipe.leave(key, size, f"it is {fitting} here, since {reason}")
        recipe.values[key] = fitting
    return fitting
