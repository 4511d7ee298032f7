"""This module finds the keys that name a model: the policy, its tokenizer, a critic, teachers and reward models."""

import copy
from collections.abc import Mapping

from rlx.config.algorithms import PpoConfig, TeacherConfig
from rlx.config.schema import Config
from rlx.config.upgrades import set_key

_TEACHERS = "algorithm.teachers."


def named_models(config: Config) -> dict[str, str]:
    """Return the hub id or the folder under each such key that the run uses."""
    algorithm = config.algorithm
    names = {"model.name": config.model.name, "model.tokenizer": config.model.tokenizer}
    if config.needs_engines:
        names |= {f"rewards.{name}.model": each.model for name, each in config.rewards.items() if each.is_reward_model}
    if isinstance(algorithm, PpoConfig):
        names["algorithm.critic"] = algorithm.critic
    if isinstance(algorithm, TeacherConfig):
        names["algorithm.teacher"] = algorithm.teacher
        names |= {_TEACHERS + env: teacher for env, teacher in algorithm.teachers.items()}
    return {key: name for key, name in names.items() if name}


def with_folders(config: Config, folders: Mapping[str, str]) -> Config:
    """Return a copy of the config that names these folders under those keys."""
    config = copy.deepcopy(config)
    config.model.revision = None
    for key, folder in folders.items():
        if isinstance(config.algorithm, TeacherConfig) and key.startswith(_TEACHERS):
            config.algorithm.teachers[key.removeprefix(_TEACHERS)] = folder  # an environment's name may have dots
        else:
            set_key(config, key, folder)
    return config
