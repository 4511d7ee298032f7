"""Offers Python functions as tools, and runs the loop in which the model calls them."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.errors import PydanticUserError

from rlx.errors import ToolError, UserError, first_line
from rlx.process.calls import call
from rlx.records import Message, Reply, Row, Tool, ToolCall
from rlx.rollout.chat import Chat


class FunctionTool:
    """This is a Python function as a tool.

    Its schema comes from the signature and the docstring. A parameter named `row` is filled by rlx.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = function.__name__
        try:
            parameters = dict(inspect.signature(function, eval_str=True).parameters)
            self._wants_row = parameters.pop("row", None) is not None
            # Under aliases, since pydantic keeps some names for itself.
            fields: dict[str, Any] = {
                f"field_{name}": (
                    Any if parameter.annotation is parameter.empty else parameter.annotation,
                    Field(... if parameter.default is parameter.empty else parameter.default, alias=name),
                )
                for name, parameter in parameters.items()
            }
            self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._arguments.model_json_schema()
        except (PydanticUserError, NameError, ValueError) as error:
            raise UserError(f"The tool {self.name} needs parameters of JSON's types: {first_line(error)}") from None
        for entry in (schema, *schema["properties"].values()):  # every token of a schema is paid for in each prompt
            entry.pop("title", None)
            entry.pop("additionalProperties", None)
        description = inspect.getdoc(function) or ""
        self.schema: Tool = {
            "type": "function",
            "function": {"name": self.name, "description": description, "parameters": schema},
        }

    async def __call__(self, arguments: dict[str, Any], row: Row) -> str:
        try:
            checked = {name.removeprefix("field_"): value for name, value in self._arguments.model_validate(arguments)}
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
            return f"Error: {'; '.join(problems)}"
        try:
            result = await call(self.function, **checked, **({"row": row} if self._wants_row else {}))
        except ToolError as error:
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


async def use_tools(chat: Chat, messages: Sequence[Message], functions: Sequence[FunctionTool], row: Row) -> Reply:
    """Let the model call tools until it answers without one, or meets a limit. Returns that last reply."""
    by_name = {function.name: function for function in functions}
    conversation = list(messages)

    async def result_of(request: ToolCall) -> str:
        if request.name not in by_name:
            return f"Error: there is no tool {request.name}. The tools are: {', '.join(by_name)}."
        return await by_name[request.name](request.arguments, row)

    while (reply := await chat.complete(conversation, [function.schema for function in functions])).tool_calls:
        conversation.append(reply.message)
        for request in reply.tool_calls:
            conversation.append(request.result(await result_of(request)))
    return reply
