"""Makes text from users, models and graders safe to show: a terminal obeys none of it, and its length is limited."""

import os
import re
import shlex
from collections.abc import Iterable

_LONGEST_LINE, _MOST_LINES = 2000, 200
_LONGEST_COMMAND = 100_000
_COMMAND = re.compile(r"  .* -m rlx[ .]")


def printable(text: str, longest_line: int = _LONGEST_LINE, most_lines: int = _MOST_LINES) -> str:
    """Return the text with its line breaks.

    A command of rlx that ends it is not shortened, so that it can be copied.
    """
    *lines, last = text.split("\n")
    if len(lines) >= most_lines:
        half = most_lines // 2
        lines = [*lines[:half], f"[and {len(lines) + 1 - 2 * half:,} more lines]", *lines[1 - half :]]
    longest_last = _LONGEST_COMMAND if lines and _COMMAND.match(last[:longest_line]) else longest_line
    return "\n".join([*(one_line(line, longest_line) for line in lines), one_line(last, longest_last)])


def one_line(text: str, longest: int = _LONGEST_LINE) -> str:
    """Return the text with control characters escaped as in Python.

    It is cut in the middle, since a remedy comes last.
    """
    if len(text) <= longest and len(escaped := _escaped(text)) <= longest:
        return escaped
    start = _escaped_within(text[:longest], longest - longest // 4)
    end = _escaped_within(text[:-longest:-1], longest // 4)
    return f"{''.join(start)} [and {len(text) - len(start) - len(end):,} more characters] {''.join(reversed(end))}"


def shell_command(arguments: Iterable[str]) -> str:
    """Return one line that a shell reads as these arguments, and that `printable` leaves as it is."""
    return " ".join(
        shlex.quote(argument) if argument.isprintable() else _ansi_c_quoted(argument) for argument in arguments
    )


def _ansi_c_quoted(argument: str) -> str:
    spelled = (
        letter
        if letter.isprintable() and letter not in "'\\!"
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(letter))
        for letter in argument
    )
    return f"$'{''.join(spelled)}'"


def _escaped(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _escaped_within(text: str, room: int) -> list[str]:
    """Return as many of the text's first characters as fit into `room`, each of them escaped."""
    escaped = []
    for character in map(_escaped, text):
        room -= len(character)
        if room < 0:
            break
        escaped.append(character)
    return escaped
