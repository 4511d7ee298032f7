"""An entry of `rewards`: a named part of an episode's reward."""

from dataclasses import dataclass
from typing import Any

from rlx.config.fields import Section, key

OWN = "env"  # the name of the part that the environment itself returns
COMPONENTS = "components"  # stands for each component of that which has no entry of its own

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
    weight: float = key(1.0, "in the sum, or under GDPO; 0 only logs it")
    function: str | None = key(None, "dotted path of f(completion, row), or of a batch function as TRL's")
    model: str | None = key(None, "a reward model, as algorithm=rm writes it; with url, the judge's name there")
    url: str | None = key(None, "the base URL of a judge that speaks OpenAI's API, such as http://host:8000/v1")
    envs: list[str] = key([], "the environments or sources that it applies to; empty is all")
    prompt: str = key(_PROMPT, "for the judge, with {prompt}, {completion}, {answer} or any {column}")
    max_score: float = key(10.0, "the judge's rating that is worth a reward of 1", gt=0)
    request: dict[str, Any] = key({}, "further fields of the judge's requests, such as max_completion_tokens")
    api_key_env: str | None = key(None, "the variable that holds the judge's API key; null sends none")
    max_concurrent: int = key(8, "calls of the function or the judge in progress at once", ge=1)
    retries: int = key(3, "further tries for a call of the function or the judge that fails", ge=0)
    timeout: float = key(120.0, "seconds for one such call", gt=0)
    patience: float = key(300.0, "seconds to wait for a judge that limits its rate or is away", ge=0)

    @property
    def is_reward_model(self) -> bool:
        return bool(self.model and not self.url)
