"""The items and tools of OpenAI's Responses, and the chat messages and tools that they stand for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from rlx.records import Message, Tool
from rlx.rollout.dialects.base import FieldError, Json
from rlx.rollout.dialects.fields import BY_TYPE, Items, text_as
from rlx.rollout.dialects.history import assistant_message, chat_call, chat_tool, unpack_reasoning

# A custom tool takes free text, for which no chat template has a form. The model sees a function of one string.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Part(BaseModel):
    """This is one piece of text in an item's content."""

    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Parts = Annotated[Items[Annotated[_Part, BY_TYPE]], text_as("input_text")]


class _Function(BaseModel):
    """This is a tool that takes JSON arguments."""

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Format(BaseModel):
    """This is the grammar of a custom tool's input."""

    syntax: str | None = None
    definition: str | None = None


class _Custom(BaseModel):
    """This is a tool that takes free text."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: _Format | None = None


class _Namespace(BaseModel):
    """This is a named group of tools."""

    type: Literal["namespace"]
    name: str = Field(max_length=256)  # it is repeated for each of its tools
    description: str | None = None
    tools: Items[Annotated[_Function | _Custom, BY_TYPE]]


AnyTool = Annotated[_Function | _Custom | _Namespace, BY_TYPE]


class _Message(BaseModel):
    """This item is a message."""

    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts


class Reasoning(BaseModel):
    """This item is the model's reasoning, as text, as a summary or packed."""

    type: Literal["reasoning"]
    id: str | None = None
    content: _Parts | None = None
    summary: _Parts | None = None
    encrypted_content: str | None = None

    @property
    def is_bare(self) -> bool:
        return not (self.content or self.summary or self.encrypted_content)


class _Call(BaseModel):
    """This is the base class of the items that call a tool."""

    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    """This item calls a function."""

    type: Literal["function_call"]
    arguments: str


class _CustomCall(_Call):
    """This item calls a custom tool."""

    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> Json:
        return {"input": self.input}


class _Output(BaseModel):
    """This item is the result of a call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Parts


class AdditionalTools(BaseModel):
    """This item offers more tools in the middle of a conversation."""

    type: Literal["additional_tools"]
    tools: Items[AnyTool]


class Reference(BaseModel):
    """This item stands for a stored one."""

    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    """Return the item with its type, which messages and references may leave out."""
    if isinstance(item, dict) and not item.get("type"):
        return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}
    return item


Item = _Message | Reasoning | _FunctionCall | _CustomCall | _Output | AdditionalTools | Reference
AnyItem = Annotated[Item, BY_TYPE, BeforeValidator(_with_type)]


@dataclass(frozen=True)
class OfferedTool:
    """This is a tool under its name at the client, and as the model sees it."""

    name: str
    namespace: str | None
    is_custom: bool
    for_model: Tool


def offered_tools(tools: Sequence[AnyTool]) -> dict[str, OfferedTool]:
    """Return the tools by the names that the model calls. One that is declared again replaces the earlier one."""
    offered: dict[str, OfferedTool] = {}
    for tool in (each for entry in tools for each in _flattened(entry)):
        name = tool.for_model["function"]["name"]
        if name in offered and offered[name].namespace != tool.namespace:
            raise FieldError("tools", f"the model would see two tools as {name!r:.80}. Rename one")
        offered[name] = tool
    return offered


def _flattened(entry: AnyTool) -> Iterator[OfferedTool]:
    namespace = entry.name if isinstance(entry, _Namespace) else None
    for index, tool in enumerate(entry.tools if isinstance(entry, _Namespace) else [entry]):
        lines = [entry.description if namespace and index == 0 else None, tool.description]
        if isinstance(tool, _Custom) and tool.format and tool.format.definition:
            lines.append(f"The input follows this {tool.format.syntax} grammar:\n{tool.format.definition}")
        parameters = _FREE_TEXT if isinstance(tool, _Custom) else tool.parameters
        for_model = chat_tool(_flat_name(namespace, tool.name), "\n".join(line for line in lines if line), parameters)
        yield OfferedTool(tool.name, namespace, isinstance(tool, _Custom), for_model)


def _flat_name(namespace: str | None, name: str) -> str:
    """Return the name of a namespace's tool. It has no dot, which some families' calls cannot hold."""
    return f"{namespace}__{name}" if namespace else name


@dataclass
class _AssistantTurn:
    """This collects the items that become one message of the assistant."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)


def chat_messages(items: Sequence[Item], response_of_call: Mapping[str, str]) -> list[Message]:
    """Return the items as chat messages.

    The assistant's reasoning, text and calls are several items, and become one.
    """
    entries: list[Message | _AssistantTurn] = []
    turn_of_response: dict[str, _AssistantTurn] = {}

    def turn_for(item: Item) -> _AssistantTurn:
        last = entries[-1] if entries else None
        if isinstance(last, _AssistantTurn):
            has_ended = (last.text or last.calls) if isinstance(item, Reasoning) else last.text
            if isinstance(item, _Call) or not has_ended:
                return last
        turn = _AssistantTurn()
        entries.append(turn)
        return turn

    for item in items:
        if isinstance(item, Reasoning):
            if reasoning := _reasoning_text(item):
                turn = turn_for(item)
                turn.reasoning.append(f"\n\n{reasoning}" if turn.reasoning else reasoning)
        elif isinstance(item, _FunctionCall | _CustomCall):
            # Some agents put each result straight after its call, although the model made the calls together.
            response = response_of_call.get(item.call_id, "")
            turn = turn_of_response.get(response) or turn_for(item)
            if response:
                turn_of_response[response] = turn
            turn.calls.append(chat_call(item.call_id, _flat_name(item.namespace, item.name), item.arguments))
        elif isinstance(item, _Output):
            entries.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
        elif isinstance(item, _Message) and item.role == "assistant":
            turn_for(item).text.append(_text(item.content, ""))
        elif isinstance(item, _Message):
            entries.append({"role": "user" if item.role == "user" else "system", "content": _text(item.content)})
    return [
        assistant_message(entry.reasoning, entry.text, entry.calls) if isinstance(entry, _AssistantTurn) else entry
        for entry in entries
    ]


def _reasoning_text(item: Reasoning) -> str:
    unpacked = unpack_reasoning(item.encrypted_content or "")
    text = _text(item.content) or unpacked or _text(item.summary, "\n\n")
    if not text and item.encrypted_content and unpacked is None:
        raise FieldError("input", "a reasoning item has only encrypted_content, which rlx did not write. Leave it out")
    return text


def _text(parts: Sequence[_Part] | None, separator: str = "\n") -> str:
    return separator.join(part.text for part in parts or ())
