"""Reads tool calls and reasoning out of a model's text. What is malformed stays text."""

import json
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from rlx.records import Tool

T = TypeVar("T")
Call = tuple[str, dict[str, Any]]

MAX_NESTING = 100
TOO_DEEP = f"JSON is nested deeper than the limit of {MAX_NESTING} levels."

_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_XML_FUNCTION = re.compile(r"\s*<function=([^>\s]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and the rest. The opening tag may be missing, since some templates write it themselves."""
    reasoning, closing, rest = text.partition("</think>")
    if not closing and not text.lstrip().startswith("<think>"):
        return "", text
    return reasoning.strip().removeprefix("<think>").strip(), rest


def parse_calls(text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
    """The text without its calls, and the calls. A call inside the reasoning is only a thought."""
    rest = split_reasoning(text)[1]
    reasoning, calls = text[: len(text) - len(rest)], []

    def take(block: re.Match[str]) -> str:
        call = _xml_call(block[1], tools) or _json_call(_loads(block[1]))
        calls.extend([call] if call else [])
        return "" if call else block[0]

    remainder = _TAGGED.sub(take, rest)  # Hermes, Qwen and Qwen's XML
    if calls:
        return (reasoning + remainder).rstrip(), calls
    if calls := _bare_calls(rest):
        return reasoning, calls
    return text, []


def _bare_calls(text: str) -> list[Call]:
    """Llama 3: the whole answer is JSON objects, with semicolons between them."""
    calls, text = [], text.strip().removeprefix("<|python_tag|>").lstrip()
    while text:
        try:
            value, end = json.JSONDecoder().raw_decode(text)
            within_limits(value)
        except (ValueError, RecursionError):
            return []
        if not (call := _json_call(value)) or not {"parameters", "arguments"} & value.keys():
            return []
        calls.append(call)
        text = text[end:].lstrip("; \n")
    return calls


def _json_call(value: Any) -> Call | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = _loads(arguments) if isinstance(arguments, str) else arguments
    return (value["name"], arguments) if isinstance(arguments, dict) else None


def _xml_call(block: str, tools: Sequence[Tool]) -> Call | None:
    """XML has no types, so the tool's schema says which values are text."""
    if not (function := _XML_FUNCTION.fullmatch(block)):
        return None
    schema: dict[str, Any] = next((tool["function"] for tool in tools if tool["function"]["name"] == function[1]), {})
    parameters = schema.get("parameters")  # as a client wrote it, in any shape
    properties = parameters.get("properties") if isinstance(parameters, dict) else None

    def typed(name: str, value: str) -> Any:
        declared = properties.get(name) if isinstance(properties, dict) else None
        if not isinstance(declared, dict) or re.search(r'"type": \[?"string"', json.dumps(declared.get("anyOf", ""))):
            return value
        if "string" in str(declared.get("type")):
            return value
        return _loads({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value), value)

    return function[1], {name: typed(name, value) for name, value in _XML_PARAMETER.findall(function[2])}


def _loads(text: str, otherwise: Any = None) -> Any:
    try:
        return within_limits(json.loads(text, strict=False))  # models write line breaks inside strings
    except (ValueError, RecursionError):
        return otherwise


def within_limits(value: T) -> T:
    """Raises ValueError for nesting that could exhaust the stack later, when the episode is rendered or saved."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        containers = [each for each in level if isinstance(each, dict | list)]
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return value
    raise ValueError(TOO_DEEP)
