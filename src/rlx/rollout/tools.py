"""Offers Python functions as tools, and runs the model's calls of them."""

import copy
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, cast

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.errors import PydanticUserError

from rlx.chat.messages import plain_tool
from rlx.errors import ToolError, UserError, first_line
from rlx.process.calls import call
from rlx.records import Message, Row, Tool, ToolCall, ToolOrFunction


class FunctionTool:
    """This is a Python function as a tool.

    Its schema comes from the signature and the docstring. A parameter named `row` is filled by rlx.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", "")
        if not self.name.isidentifier():
            raise UserError(f"The tool {function!r:.80} has no name for the model to call it by. Define it with def.")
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


class Toolbox:
    """A toolbox holds the tools of one episode, each of which is a Python function or only a schema."""

    def __init__(self, row: Row) -> None:
        self._row = copy.deepcopy(row)  # a tool may change it
        self._functions: dict[Callable[..., Any], FunctionTool] = {}  # so that a schema is made once, not in each turn

    def schemas(self, tools: Sequence[ToolOrFunction]) -> list[Tool]:
        if not any(map(callable, tools)):
            return cast(list[Tool], list(tools))
        return [tool.schema if isinstance(tool, FunctionTool) else tool for tool in self._by_name(tools).values()]

    async def run(self, calls: Sequence[ToolCall], tools: Sequence[ToolOrFunction]) -> list[Message]:
        """Run the calls one after another, and return the message that answers each."""
        by_name = self._by_name(tools)
        results = []
        for request in calls:
            tool = by_name.get(request.name)
            if tool is None:
                text = f"Error: there is no tool {request.name}. The tools are: {', '.join(by_name)}."
            elif isinstance(tool, FunctionTool):
                text = await tool(request.arguments, self._row)
            else:
                raise UserError(
                    f"chat.run_tools cannot run {request.name}, which is a schema without a function. Pass the "
                    "function as the tool, or answer that call yourself with call.result(text)."
                )
            results.append(request.result(text))
        return results

    def _by_name(self, tools: Sequence[ToolOrFunction]) -> dict[str, FunctionTool | Tool]:
        by_name: dict[str, FunctionTool | Tool] = {}
        for given in tools:
            tool = self._function_tool(given) if callable(given) else given
            name = tool.name if isinstance(tool, FunctionTool) else plain_tool(tool)["function"]["name"]
            if name in by_name:
                raise UserError(f"Two tools are called {name}, so the model cannot tell them apart. Rename one.")
            by_name[name] = tool
        return by_name

    def _function_tool(self, function: Callable[..., Any]) -> FunctionTool:
        if isinstance(function, FunctionTool):
            return function
        if function not in self._functions:
            self._functions[function] = FunctionTool(function)
        return self._functions[function]
