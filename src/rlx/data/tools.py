"""The tools that a row lists and the calls that it holds, in OpenAI's form."""

import json
import re
from typing import Any

from rlx.data.values import as_json, is_empty, structured
from rlx.records import Tool

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_REASONING = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama's, LangChain's and Anthropic's
_CALL_KEYS = {"id", "type", "index", "function", "name", *_ARGUMENT_KEYS}


def describes_tools(cell: Any) -> bool:
    """Return whether a cell holds objects, or broken text of them, as opposed to a few words or names."""
    value = structured(cell)
    if isinstance(value, str):
        return "{" in value and value.lstrip().startswith(("[", "{"))
    return isinstance(value, dict) or (isinstance(value, list) and any(map(describes_tools, value)))


def read_tools(cell: Any) -> list[Tool]:
    if is_empty(value := structured(cell)):
        return []
    return [_tool(structured(entry)) for entry in (value if isinstance(value, list) else [value])]


def _tool(entry: Any) -> Tool:
    function = {name: value for name, value in _function(entry, "a tool").items() if name != "type"}
    if "input_schema" in function:  # Anthropic's name for them
        function["parameters"] = function.pop("input_schema")
    if "parameters" in function:
        function["parameters"] = _schema(structured(function["parameters"]))
    return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}


def _schema(schema: Any) -> Any:
    """Return the schema without its nulls, which are only padding in a file that was once Parquet."""
    if not isinstance(schema, dict):
        return schema
    return {name: _schema(value) for name, value in schema.items() if value is not None or name in ("default", "const")}


def read_call(entry: Any, new_id: str) -> dict[str, Any]:
    """Return the call in OpenAI's form. It gets `new_id` if it has no id."""
    entry = structured(entry)
    function = _function(entry, "a call")
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
    try:
        for _ in range(2):  # some files have them as JSON text of JSON text
            arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = structured(arguments)
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {function['name']} are no JSON object. Fix or remove the row.")
    called = {"name": function["name"], "arguments": as_json(arguments)}
    return {"id": entry.get("id") or new_id, "type": "function", "function": called}


def unread_in_call(entry: Any) -> list[str]:
    """Return the fields of a call that `read_call` passes over."""
    entry = structured(entry)
    fields = entry | _function(entry, "a call")
    return [name for name, value in fields.items() if name not in _CALL_KEYS and not is_empty(value)]


def split_calls(content: str) -> tuple[str, list[Any]]:
    """Return the text and the calls of a turn of ShareGPT's `function_call`, which may begin with reasoning."""
    opening = match[0] if (match := _REASONING.match(content)) else ""
    rest = content[len(opening) :]
    if isinstance(structured(rest), str) and (tagged := _TAGGED_CALL.findall(rest)):
        opening, texts = opening + _TAGGED_CALL.sub("", rest), tagged
    else:
        texts = [rest]
    calls: list[Any] = []
    for value in map(structured, texts):
        calls += value if isinstance(value, list) and value else [value]
    return opening.strip(), calls


def _function(entry: Any, what: str) -> dict[str, Any]:
    function = structured(entry.get("function") or entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f"{what} is not in OpenAI's form, an object with a name: {entry!r:.80}. Fix or remove it.")
    return function
