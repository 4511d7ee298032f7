"""This module defines the `logger` group."""

from dataclasses import dataclass

from rlx.config.fields import Component, key


@dataclass
class WandbConfig(Component):
    """This is `logger=wandb`."""

    _target_: str = "rlx.artifacts.loggers.WandbLogger"

    project: str | None = key(None, "the W&B project; null is WANDB_PROJECT, or else rlx")
    entity: str | None = key(None, "the W&B team or user; null is your default entity")
    group: str | None = key(None, "the W&B group of the run")
    tags: list[str] = key([], "tags of the run")
    offline: bool = key(False, "write to the run folder only, for `wandb sync` later; WANDB_MODE works too")


@dataclass
class TensorBoardConfig(Component):
    """This is `logger=tensorboard`."""

    _target_: str = "rlx.artifacts.loggers.TensorBoardLogger"


@dataclass
class MlflowConfig(Component):
    """This is `logger=mlflow`."""

    _target_: str = "rlx.artifacts.mlflow_logger.MlflowLogger"

    tracking_uri: str | None = key(None, "a server or a database; null is MLFLOW_TRACKING_URI, or else the run folder")
    experiment: str | None = key(None, "the MLflow experiment; null is MLFLOW_EXPERIMENT_NAME, or else rlx")
    tags: dict[str, str] = key({}, "tags of the run, by name")
