"""This module tells the columns that `data.prompt_template` names from its other braces, such as LaTeX's."""

import re
from dataclasses import dataclass

PROMPT = "prompt"

_NAME = r" *[^\W\d][\w .-]*(?:\[-?\d+\][\w.]*)* *"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
# \n and \t are no commands: they are what a shell leaves of a line break and a tab.
_COMMAND = r"\\(?![nt]\{)(?:boxed |[A-Za-z]+\*?)(?:\[[^\]{}]*\])?"
_PIECE = re.compile(
    rf"(?P<latex>{_COMMAND}(?:(?!\{{prompt\}}){_GROUP})+)|\{{\{{(?P<escaped>{_NAME})\}}\}}|\{{(?P<name>{_NAME})\}}"
)


@dataclass(frozen=True)
class Placeholder:
    """A placeholder is a `{name}` in a prompt template, which a column fills."""

    name: str
    written: str  # with its braces
    may_be_text: bool  # whether it stays as it is where no column has the name, as `x^{n}` and `{your answer}` do


def parse_template(template: str, *, with_columns: bool) -> list[str | Placeholder]:
    """Return the template's text and placeholders, in order. `{prompt}` is one wherever it stands."""
    pieces: list[str | Placeholder] = []
    end = 0
    for match in _PIECE.finditer(template) if with_columns else ():
        if match["latex"] or PROMPT in (match["escaped"], match["name"]):
            continue
        pieces += _around_prompt(template[end : match.start()])
        if match["escaped"]:
            pieces.append(f"{{{match['escaped']}}}")
        else:
            name = match["name"].strip()
            is_script = template[: match.start()].endswith(("^", "_"))
            pieces.append(Placeholder(name, match[0], may_be_text=is_script or " " in name))
        end = match.end()
    return pieces + _around_prompt(template[end:])


def _around_prompt(text: str) -> list[str | Placeholder]:
    written = f"{{{PROMPT}}}"
    first, *others = text.split(written)
    pieces: list[str | Placeholder] = [first]
    for other in others:
        pieces += [Placeholder(PROMPT, written, may_be_text=False), other]
    return pieces
