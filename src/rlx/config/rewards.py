"""This module defines an entry of `rewards`: a named part of an episode's reward."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from rlx.config.fields import Component, Section, key

ENV_REWARD = "env"  # the name of the entry that holds what the environment returns, or what `env.reward` does
COMPONENTS = "components"  # stands for each component of that reward which has no entry of its own

FUNCTION_GRADER = "rlx.rewards.functions.function_grader"
_JUDGE = "rlx.rewards.judge.Judge"
_REWARD_MODEL = "rlx.rewards.reward_model.RewardModel"

_PROMPT = """\
Rate how well the response serves the request, from 0 (useless) to 10 (perfect).

<request>
{prompt}
</request>

<response>
{completion}
</response>

End your reply with a line of the form "Rating: N", and write nothing after it."""


@dataclass
class RewardConfig(Section):
    """This is an entry of `rewards` that is a function, a reward model, a judge, or only the weight of a component."""

    weight: float = key(1.0, "this part's weight in the reward, or under GDPO in the advantage; 0 only logs it")
    function: str | None = key(None, "dotted path of f(completion, row), or of a batch function as TRL's")
    args: dict[str, Any] = key({}, "keyword arguments of that function")
    model: str | None = key(None, "a reward model, as algorithm=rm writes it; with url, the judge's name there")
    url: str | None = key(None, "the base URL of a judge that speaks OpenAI's API, such as http://host:8000/v1")
    envs: list[str] = key([], "the environments or sources that it applies to; empty is all")
    prompt: str = key(_PROMPT, "the judge's prompt, with {prompt}, {completion}, {answer} or any {column}")
    max_score: float = key(10.0, "the judge's rating that is worth a reward of 1", gt=0)
    request: dict[str, Any] = key({}, "further fields of the judge's requests, such as max_completion_tokens")
    api_key_env: str | None = key(None, "the variable that holds the judge's API key; null sends none")
    max_concurrent: int = key(8, "calls of the function or the judge in progress at once", ge=1)
    retries: int = key(3, "further tries for a call of the function or the judge that fails", ge=0)
    timeout: float = key(120.0, "seconds for one call of the function or the judge", gt=0)
    patience: float = key(300.0, "seconds to wait for a judge that limits its rate or is away", ge=0)

    @property
    def is_reward_model(self) -> bool:
        return bool(self.model and not self.url)

    @property
    def grader_target(self) -> str | None:
        """Return the `_target_` that follows from the keys. It is not stored, so a run's files name no class for it."""
        if self.url:
            return _JUDGE
        if self.function:
            return FUNCTION_GRADER
        return _REWARD_MODEL if self.model else None


def _as_in_any_entry(name: str) -> Any:
    entry = RewardConfig.__dataclass_fields__[name]
    return field(default=entry.default, default_factory=entry.default_factory, metadata=entry.metadata)


@dataclass
class CustomRewardConfig(Component):
    """This is an entry of `rewards` whose `_target_` is the user's, and gives a reward function.

    It has fewer keys than a RewardConfig, so that the user's arguments may be called `model`, `url` or `prompt`.
    """

    weight: float = _as_in_any_entry("weight")
    envs: list[str] = _as_in_any_entry("envs")
    max_concurrent: int = _as_in_any_entry("max_concurrent")
    retries: int = _as_in_any_entry("retries")
    timeout: float = _as_in_any_entry("timeout")

    # To the checks and the plan, it is an entry with a function.
    model: ClassVar[None] = None
    url: ClassVar[None] = None
    is_reward_model: ClassVar[bool] = False
    grader_target: ClassVar[str] = FUNCTION_GRADER

    @property
    def function(self) -> str:
        return self._target_


RewardEntry = RewardConfig | CustomRewardConfig


def reward_schema(keys: dict[str, Any]) -> tuple[type[RewardEntry], dict[str, Any]]:
    """Choose the schema for an entry as the user wrote it. Returns it with the values of its fields."""
    if keys.get("_target_") is None:
        return RewardConfig, {name: value for name, value in keys.items() if name != "_target_"}
    known = {entry.name for entry in fields(CustomRewardConfig)}
    values = {name: value for name, value in keys.items() if name in known}
    arguments = {name: value for name, value in keys.items() if name not in known}
    return CustomRewardConfig, values | {"extra_arguments": arguments}
