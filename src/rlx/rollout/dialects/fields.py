"""Checks the fields of a request, so that each refusal names its field."""

from collections.abc import Collection
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from rlx.rollout.dialects.base import FieldError

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

# Validation ends at the first wrong item, since describing millions of them takes gigabytes.
Items = Annotated[list[T], Field(fail_fast=True)]
Stops = Annotated[Items[Annotated[str, Field(min_length=1)]], Field(max_length=1000)]  # sought after every token
BY_TYPE = Field(discriminator="type")

FORCED_CALL = "rlx cannot force a call, since what is trained must be what the model would sample. Use auto or none"
FORCED_FORMAT = "rlx cannot force a format, since what is trained must be what the model would sample"

_SAMPLING_FIELDS = {"model", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty"}
_LISTS = ("messages", "input", "system", "tools", "content", "output")


def only(*allowed: Any, because: str) -> AfterValidator:
    """Return a validator for a field that rlx can honour only if it is empty or has one of these values."""

    def check(value: Any) -> Any:
        if value and value not in allowed:
            raise ValueError(because)
        return value

    return AfterValidator(check)


def text_as(kind: str, key: str = "text") -> BeforeValidator:
    """Return a validator for a list that a client may abbreviate to a string."""
    return BeforeValidator(lambda value: [{"type": kind, key: value}] if isinstance(value, str) else value)


def validated(model: type[Model], body: Any) -> Model:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        problem = error.errors()[0]
    context = problem.get("ctx", {})
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "union_tag_invalid":
        reason = f"rlx cannot honour the type {context['tag']!r:.80} here, only {context['expected_tags']}"
    raise FieldError(_path(body, problem["loc"]), reason)


def _path(value: Any, location: tuple[int | str, ...]) -> str:
    """Return the field's path as the client wrote it. Pydantic's also holds the type that it chose from each union."""
    path = []
    is_item = False
    for index, step in enumerate(location, start=1):
        is_last = index == len(location)
        names_type = is_item and not is_last and isinstance(value, dict) and step == value.get("type")
        is_item = isinstance(value, list) and isinstance(step, int)
        if is_item or (isinstance(value, dict) and step in value and not names_type):
            path.append(step)
            value = value[step]
        elif isinstance(value, dict) and is_last:  # it is missing
            path.append(step)
    return ".".join(map(str, path))


def count_items(body: Any) -> int:
    """Return how many messages, parts and tools a request has. This is quicker than checking them."""
    count = 0
    level = [body] if isinstance(body, dict) else []
    while level:
        lists = [value for each in level for name in _LISTS if isinstance(value := each.get(name), list)]
        level = [item for items in lists for item in items if isinstance(item, dict)]
        count += len(level)
    return count


def unknown_fields(body: dict[str, Any], model: type[BaseModel], ignored: Collection[str]) -> list[str]:
    known = {*model.model_fields, *ignored, *_SAMPLING_FIELDS}
    return [name for name in body if name not in known]


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Return the template's variables for an effort of reasoning, as OpenAI names those."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
