"""This module defines the whole config, and the options of each group."""

from collections.abc import Iterator
from dataclasses import Field, asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any

from rlx.config import algorithms, sections
from rlx.config.clusters import ClusterConfig, RayConfig, ServiceConfig, SlurmConfig
from rlx.config.engines import GenerationConfig, SglangConfig, TrtllmConfig, VllmConfig
from rlx.config.envs import (
    FunctionConfig,
    GymConfig,
    MathConfig,
    PromptsConfig,
    ReasoningGymConfig,
    SudokuConfig,
    SweConfig,
    ToolsConfig,
)
from rlx.config.fields import MISSING, Component, Section, key
from rlx.config.loggers import MlflowConfig, TensorBoardConfig, WandbConfig
from rlx.config.policies import AutomodelConfig, MegatronConfig, PolicyConfig
from rlx.config.rewards import RewardConfig

GROUPS: dict[str, dict[str, type[Component]]] = {
    "algorithm": {
        schema.name: schema
        for schema in (
            algorithms.GrpoConfig,
            algorithms.DistillConfig,
            algorithms.PpoConfig,
            algorithms.SftConfig,
            algorithms.DpoConfig,
            algorithms.RmConfig,
            algorithms.EvalConfig,
            algorithms.JustGrpoConfig,
            algorithms.DiffuGrpoConfig,
        )
    },
    "policy": {"fsdp": PolicyConfig, "automodel": AutomodelConfig, "megatron": MegatronConfig},
    "generation": {"torch": GenerationConfig, "vllm": VllmConfig, "sglang": SglangConfig, "trtllm": TrtllmConfig},
    "env": {
        "math": MathConfig,
        "sudoku": SudokuConfig,
        "reasoning_gym": ReasoningGymConfig,
        "function": FunctionConfig,
        "prompts": PromptsConfig,
        "tools": ToolsConfig,
        "swe": SweConfig,
        "gym": GymConfig,
    },
    "cluster": {"local": ClusterConfig, "ray": RayConfig, "slurm": SlurmConfig},
}
# Unlike the groups above, any number of these may be chosen. Each lies at logger.NAME.
LOGGERS: dict[str, type[Component]] = {"wandb": WandbConfig, "tensorboard": TensorBoardConfig, "mlflow": MlflowConfig}

# Mappings whose entries the user names, with the schema of an entry.
NAMED: dict[str, type[Section]] = {
    "data.sources": sections.SourceConfig,
    "rewards": RewardConfig,
    "cluster.services": ServiceConfig,
}


@dataclass
class Config(Section):
    """This is the config of one run: its sections, and the chosen option of each group."""

    model: sections.ModelConfig = field(default_factory=sections.ModelConfig)
    data: sections.DataConfig = field(default_factory=sections.DataConfig)
    optim: sections.OptimConfig = field(default_factory=sections.OptimConfig)
    rollout: sections.RolloutConfig = field(default_factory=sections.RolloutConfig)
    endpoint: sections.EndpointConfig = field(default_factory=sections.EndpointConfig)
    validation: sections.ValidationConfig = field(default_factory=sections.ValidationConfig)
    checkpoint: sections.CheckpointConfig = field(default_factory=sections.CheckpointConfig)
    run: sections.RunConfig = field(default_factory=sections.RunConfig)
    algorithm: algorithms.AlgorithmConfig = MISSING
    policy: PolicyConfig = MISSING
    generation: GenerationConfig = MISSING
    env: Component = MISSING
    cluster: ClusterConfig = MISSING
    logger: dict[str, Any] = field(default_factory=dict)
    rewards: dict[str, Any] = key({}, "by name, parts of the reward beside the environment's own")
    vars: dict[str, Any] = key({}, "by name, values of your own for other keys to refer to, as in ${vars.length}")
    dry_run: bool = key(False, "check everything that needs no model, print the plan, and start nothing")
    # This is no key. The check fills in the option or the preset that Hydra chose for `algorithm`, such as dapo.
    algorithm_choice: str = field(default="", metadata={"omegaconf_ignore": True})

    @property
    def group_size(self) -> int:
        """Return the number of episodes for each task of a step."""
        return getattr(self.algorithm, "group_size", self.validation.samples_per_prompt)

    @property
    def replays_kept_sets(self) -> bool:
        """This says whether the run trains on answers that it samples under top-p or top-k."""
        return self.generation.truncates and self.algorithm.trains and self.algorithm.samples

    @property
    def replays_routes(self) -> bool:
        """This says whether the engines report the experts of each token, for the policy to train with."""
        return self.policy.router_replay and self.algorithm.trains and self.algorithm.samples

    @property
    def server_patience(self) -> float:
        """A server that episodes need counts as dead after so many silent seconds, before they have all timed out."""
        return max(min(self.rollout.timeout, self.cluster.stall_timeout), 10.0)

    @property
    def episodes_have_bulk(self) -> bool:
        """This says whether training episodes hold arrays that rollout workers leave in Ray's object store."""
        return self.replays_routes or self.replays_kept_sets

    @property
    def validates_by_reward(self) -> bool:
        """Return whether an algorithm that trains on written answers also plays episodes, to validate."""
        return self.validation.by_reward and not self.algorithm.samples

    @property
    def needs_engines(self) -> bool:
        """Return whether the run plays any episodes, and so has engines, an environment and rewards."""
        return self.algorithm.samples or self.validation.by_reward

    @property
    def freezes_router(self) -> bool:
        """Return `policy.freeze_router`, where null freezes in RL. It leaves that to any named targets of LoRA."""
        if self.policy.freeze_router is None:
            return self.algorithm.samples and not self.model.lora.targets
        return self.policy.freeze_router

    def backend_config(self, *, is_policy: bool) -> PolicyConfig:
        """Return `policy` as one model's backend gets it. Only the policy itself replays routes and balances load."""
        if is_policy:
            return replace(self.policy, freeze_router=self.freezes_router)
        # A critic has no adapters, so LoRA's targets do not decide for it.
        frozen = self.algorithm.samples if self.policy.freeze_router is None else self.policy.freeze_router
        return replace(
            self.policy, freeze_router=frozen, router_replay=False, router_bias_rate=0.0, router_balance_coef=0.0
        )

    @property
    def needs_ranks(self) -> bool:
        return self.algorithm.trains or any(reward.is_reward_model for reward in self.rewards.values())


def documented_keys(schema: type, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    """Yield the dotted name and the field of each key under `schema`, short of any group."""
    for entry in fields(schema):
        if "description" in entry.metadata:
            yield prefix + entry.name, entry
        elif isinstance(entry.default_factory, type) and is_dataclass(entry.default_factory):
            yield from documented_keys(entry.default_factory, f"{prefix}{entry.name}.")


def all_keys() -> dict[str, Field[Any]]:
    """Return every key of every option."""
    keys = dict(documented_keys(Config))
    for group, options in GROUPS.items():
        for schema in options.values():
            keys.update(documented_keys(schema, f"{group}."))
    for name, schema in LOGGERS.items():
        keys.update(documented_keys(schema, f"logger.{name}."))
    return keys


def to_dict(section: Section) -> dict[str, Any]:
    """Return plain values, laid out as a recipe would have them."""

    def merge_extra_arguments(items: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(items)
        arguments = values.pop("extra_arguments", {})
        return values | arguments

    values = asdict(section, dict_factory=merge_extra_arguments)
    if isinstance(section, Config):
        del values["algorithm_choice"]
    return values


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value})
    return flat
