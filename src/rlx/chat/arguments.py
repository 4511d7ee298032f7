"""Reads the names and arguments in the body of a tool call. Each reader raises ValueError for a malformed body."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rlx.chat.formats import CallFormat
from rlx.records import Tool

T = TypeVar("T")
Call = tuple[str, dict[str, Any]]

MAX_NESTING = 100
TOO_DEEP = f"JSON is nested deeper than the limit of {MAX_NESTING} levels."

_DEEPEST_UNION = 4
_JSON = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
# Some templates escape nothing, so a string ends only at a quote where a value can end.
_PYTHON_STRING = r"""(?P<quote>'''|\"\"\"|['"])(?P<inside>(?:\\.|[^\\])*?)(?P=quote)(?=\s*[,:)\]}])"""
_PYTHON_TOKEN = re.compile(rf"{_PYTHON_STRING}|[^'\"]", re.DOTALL)
_PYTHON_CALL = re.compile(r"[\s,]*([\w.:/-]+)\(")
_PYTHON_KEY = re.compile(r"[\s,]*([^\s=,()]+)\s*=\s*")
_PYTHON_CALL_END = re.compile(r"[\s,]*\)")


@dataclass(frozen=True)
class CallBody:
    """A call's body is the text between its opening and closing marks, with what else is needed to read that."""

    text: str
    name: str  # empty where the text holds it
    format: CallFormat
    tools: Sequence[Tool]


def read_calls(body: CallBody) -> list[Call]:
    """Return the calls in a body. There are none if it is malformed."""
    try:
        calls = _READERS[body.format.body_reader](body)
        within_limits([arguments for _, arguments in calls])
    except (ValueError, RecursionError):
        return []
    return calls if all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls) else []


def within_limits(value: T) -> T:
    """Raises ValueError for nesting that could exhaust the stack later, when the episode is rendered or saved."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        containers = [each for each in level if isinstance(each, dict | list)]
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return value
    raise ValueError(TOO_DEEP)


def _json_arguments(body: CallBody) -> list[Call]:
    return [(body.name, _JSON.decode(body.text.strip() or "{}"))]


def _json_calls(body: CallBody) -> list[Call]:
    """Reads objects with a name and arguments: one, a list of them, or several with separators between them."""
    return list(map(_call_in, _json_objects(body.text)))


def _bare_json_calls(body: CallBody) -> list[Call]:
    """Reads calls in JSON without marks, where only its arguments tell a call from an answer in JSON."""
    objects = _json_objects(body.text)
    if not all(each.keys() & {"parameters", "arguments"} for each in objects):
        raise ValueError("An object has no arguments.")
    return list(map(_call_in, objects))


def _arguments_by_name(body: CallBody) -> list[Call]:
    """Reads objects of the form {NAME: ARGUMENTS}."""
    return [call for each in _json_objects(body.text) for call in each.items()]


def _json_objects(text: str) -> list[dict[str, Any]]:
    objects = []
    text = text.strip()
    while text:
        value, end = _JSON.raw_decode(text)
        objects += value if isinstance(value, list) else [value]
        text = text[end:].lstrip(";, \n")
    if not all(isinstance(each, dict) for each in objects):
        raise ValueError("A call is no object.")
    return objects


def _call_in(written: dict[str, Any]) -> Call:
    name: Any = next((written[key] for key in _NAME_KEYS if key in written), None)
    arguments: Any = next((written[key] for key in _ARGUMENT_KEYS if key in written), {})
    return name, _JSON.decode(arguments) if isinstance(arguments, str) else arguments


def _tags(body: CallBody) -> list[Call]:
    """Reads a tag for each argument. Tags have no types, so the tool's schema says which values are text."""
    tag = re.compile(rf"\s*+{body.format.tag}", re.DOTALL)
    text = body.text.rstrip()
    function = next((tool["function"] for tool in body.tools if tool["function"]["name"] == body.name), None)
    parameters = function and function.get("parameters")
    arguments = {}
    position = 0
    while position < len(text):
        if not (match := tag.match(text, position)):
            raise ValueError("There is text outside the tags.")
        key, value = match["key"].strip(), match["value"]
        position = match.end()
        if "string" in tag.groupindex:
            is_text = match["string"] == "true"
        else:
            is_text = _is_text(value, _choices(_lookup(parameters, ["properties", key]), parameters))
        arguments[key] = value if is_text else _literal_or_text(value)
    return [(body.name, arguments)]


def _lookup(schema: Any, path: list[str]) -> Any:
    """Return a part of a schema, which a client may have written in any shape. It is None if there is no such part."""
    for key in path:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _choices(schema: Any, root: Any, depth: int = 0) -> list[dict[str, Any]]:
    """Return the alternatives that a schema allows, through unions and references.

    The depth ends references in a circle.
    """
    if not isinstance(schema, dict) or depth > _DEEPEST_UNION:
        return []
    inner = [each for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for each in schema[key]]
    if isinstance(reference := schema.get("$ref"), str):
        inner.append(_lookup(root, reference.split("/")[1:]))
    return [schema, *(choice for each in inner for choice in _choices(each, root, depth + 1))]


def _is_text(value: str, choices: list[dict[str, Any]]) -> bool:
    """Return whether an argument is text. An undeclared one is, and a null is not where the schema allows one."""
    types = str([choice.get("type") for choice in choices if "enum" not in choice])
    if value.strip() in ("null", "None") and ("null" in types or any(choice.get("nullable") for choice in choices)):
        return False
    listed = [member for choice in choices if isinstance(choice.get("enum"), list) for member in choice["enum"]]
    return not choices or "string" in types or value in listed


def _literal_or_text(text: str) -> Any:
    try:
        return within_limits(_literal(text.strip()))
    except (ValueError, RecursionError):
        return text


def _literal(text: str) -> Any:
    """Return a value in JSON or in Python. Templates mix the two."""
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as \d, which stay as they are
            return json.loads(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError("This is no literal.") from error


def _gemma(body: CallBody) -> list[Call]:
    """Reads Gemma's JSON, which has bare keys, a token for each quote, and no escapes."""
    pieces = body.text.split(body.format.quote)
    if len(pieces) % 2 == 0:
        raise ValueError("A string is not closed.")

    def as_json(between_strings: str) -> str:
        with_nulls = re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", between_strings)
        return re.sub(r'(?<=[{,])\s*([^{}\[\],:"\s][^{}\[\],:"]*):', lambda key: f"{json.dumps(key[1])}:", with_nulls)

    text = "".join(json.dumps(piece) if index % 2 else as_json(piece) for index, piece in enumerate(pieces))
    return [(body.name, _JSON.decode(text.strip()))]


def _python_calls(body: CallBody) -> list[Call]:
    """Reads calls such as `f(a=1), g()`, in a list or not. Python's parser cannot, since names need not be valid."""
    text = body.text.strip().removeprefix("[").removesuffix("]").rstrip(", \n")
    position = 0
    calls = []
    while position < len(text):
        if not (call := _PYTHON_CALL.match(text, position)):
            raise ValueError("This is no call.")
        arguments = {}
        position = call.end()
        while not (end := _PYTHON_CALL_END.match(text, position)):
            if not (key := _PYTHON_KEY.match(text, position)):
                raise ValueError("An argument has no name.")
            arguments[key[1]], position = _python_value(text, key.end())
        calls.append((call[1], arguments))
        position = end.end()
    return calls


def _python_value(text: str, start: int) -> tuple[Any, int]:
    """Return the value that begins at `start`, and where it ends."""
    depth = 0
    position = start
    source: list[str] = []
    while token := _PYTHON_TOKEN.match(text, position):
        if depth == 0 and token[0] in ",)":
            return _literal("".join(source).strip()), position
        if token[0] in "([{":
            depth += 1
        elif token[0] in ")]}":
            depth -= 1
        if token["quote"]:
            escapes = {token["quote"][0]: f"\\{token['quote'][0]}", "\n": "\\n", "\r": "\\r"}
            inside = "".join(escapes.get(piece, piece) for piece in re.findall(r"(?s)\\.|.", token["inside"]))
            source.append(token["quote"][0] + inside + token["quote"][0])
        else:
            source.append(token[0])
        position = token.end()
    raise ValueError("A value does not end.")


_READERS: dict[str, Callable[[CallBody], list[Call]]] = {
    "json_arguments": _json_arguments,
    "json_calls": _json_calls,
    "bare_json_calls": _bare_json_calls,
    "json_by_name": _arguments_by_name,
    "tags": _tags,
    "gemma": _gemma,
    "python_calls": _python_calls,
}
