"""Fills `data.prompt_template` from a row."""

import difflib
import json
import re
from collections.abc import Iterator

from rlx.config.prompt_template import PROMPT, Placeholder, parse_template
from rlx.data.columns import Columns
from rlx.data.messages import text_of
from rlx.errors import suggest


class PromptTemplate:
    """This is a parsed `data.prompt_template`. Faults are raised as ValueError.

    The first row of a file decides which doubtful braces are text.
    """

    def __init__(self, template: str | None, first: Columns, *, with_columns: bool) -> None:
        pieces = parse_template(template or f"{{{PROMPT}}}", with_columns=with_columns)
        if with_columns and template:
            pieces = list(_with_unusual_names(pieces, first))
        self._pieces = [piece if isinstance(piece, str) else _checked(piece, first) for piece in pieces]
        names = [piece.name for piece in self._pieces if isinstance(piece, Placeholder)]
        self.has_prompt = PROMPT in names
        self.columns = [name for name in dict.fromkeys(names) if name != PROMPT]
        if not names:
            raise ValueError("data.prompt_template has no {prompt} and no column of this row. Add one to it.")

    def values(self, columns: Columns) -> dict[str, str]:
        """Return the text of each column that the template names."""
        texts = {}
        for name in self.columns:
            value = columns.take(name, "template's text")
            text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else text_of(value)
            if text is None:
                raise ValueError(f"data.prompt_template has {{{name}}}, and this row has none. Add it, even if as ''.")
            texts[name] = text
        return texts

    def fill(self, prompt: str, values: dict[str, str]) -> str:
        """Return the template with its placeholders filled in one pass, so that braces in the row's text stay text."""
        texts = values | {PROMPT: prompt}
        return "".join(piece if isinstance(piece, str) else texts[piece.name] for piece in self._pieces)


def _with_unusual_names(pieces: list[str | Placeholder], first: Columns) -> Iterator[str | Placeholder]:
    """Braces around a name such as `Price ($)` count as text, until the row shows that it is a column."""
    names = [name for name in first.row if any(map(str.isalpha, name)) and not _is_usual(name)]
    if not names:
        yield from pieces
        return
    pattern = re.compile(r"(?<!\{)\{(" + "|".join(map(re.escape, names)) + r")\}")
    for piece in pieces:
        if isinstance(piece, Placeholder):
            yield piece
            continue
        for index, text in enumerate(pattern.split(piece)):
            yield Placeholder(text, f"{{{text}}}", may_be_text=False) if index % 2 else text


def _is_usual(name: str) -> bool:
    return any(isinstance(piece, Placeholder) for piece in parse_template(f"{{{name}}}", with_columns=True))


def _checked(placeholder: Placeholder, first: Columns) -> str | Placeholder:
    if placeholder.name == PROMPT or first.path(placeholder.name):
        return placeholder
    names = [PROMPT, *first.names()]
    is_misspelt = difflib.get_close_matches(placeholder.name.lower(), [name.lower() for name in names], cutoff=0.8)
    if placeholder.may_be_text and not is_misspelt:
        return placeholder.written
    raise ValueError(
        f"data.prompt_template has {placeholder.written}, which is not a column. {suggest(placeholder.name, names)} "
        f"To send it as text, write {{{placeholder.written}}}."
    )
