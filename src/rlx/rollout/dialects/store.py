"""What one episode's responses leave behind, for later requests that refer to them by id."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Item = dict[str, Any]


@dataclass(frozen=True, slots=True, eq=False)
class _Node:
    """A node is one item of a history, and points to the item before it."""

    parent: "_Node | None"
    item: str  # as JSON


class ResponseStore:
    """This store holds one episode's responses. Their histories form a tree, so each repeated item is kept once."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[_Node | None, str], _Node] = {}
        self._texts: dict[str, str] = {}
        self._responses: dict[str, _Node | None] = {}
        self._outputs: dict[str, _Node] = {}
        self.response_of_call: dict[str, str] = {}  # by their ids, and also for responses that are not stored

    def add(self, response_id: str, inputs: Iterable[Item], outputs: Mapping[str, Item]) -> None:
        """Stores what a response read, and what it wrote by the items' ids."""
        node = None
        for item in inputs:
            node = self._child(node, item)
        for item_id, item in outputs.items():
            node = self._outputs[item_id] = self._child(node, item)
        self._responses[response_id] = node

    def history(self, response_id: str) -> list[Item] | None:
        """Return the items that a response read and wrote. It is None if it is not stored."""
        if response_id not in self._responses:
            return None
        items = []
        node = self._responses[response_id]
        while node:
            items.append(json.loads(node.item))
            node = node.parent
        return items[::-1]

    def output(self, item_id: str) -> Item | None:
        return json.loads(self._outputs[item_id].item) if item_id in self._outputs else None

    def _child(self, parent: _Node | None, item: Item) -> _Node:
        text = json.dumps(item)
        text = self._texts.setdefault(text, text)  # one copy, also where the agent has rewritten what came before
        return self._nodes.setdefault((parent, text), _Node(parent, text))
