"""This module knows which keys hold text, and the signs that YAML or a shell has mangled a text.

What may be meant is left alone.
"""

import functools
import re
from typing import Literal

from rlx.config.schema import NAMED, all_keys, documented_keys
from rlx.config.upgrades import generic_key

_TEXT_MAPPINGS = re.compile(r"(cluster\.(partitions|sbatch|services\.[^.]+\.variables)|algorithm\.teachers)\.[^.]+")
_PROMPTS = ("data.prompt_template", "data.system_prompt", "rewards.prompt")
_STOP = "generation.stop"

# LaTeX's commands that begin like a tab or a line break, and whose rest is no word.
_LATEX = re.compile(
    r"\\(times|text(bf|it|rm|tt|sf|sc|style|color|backslash)?|theta|tau|tanh|to|tfrac|tbinom|tilde|therefore|thinspace"
    r"|triangle(left|right|down|q)?|n(eq|eg|abla|otin|ewline|ewcommand|ewpage|oindent|onumber|leq|geq|subseteq))(?![A-Za-z])"
)
# The rest of these may well begin a line, so they count only inside a formula.
_SHORT_LATEX = re.compile(r"\\(tan|top|tag|ne|nu|ni|not|nmid)(?![A-Za-z.)])")
_ESCAPES = {
    "a": "a bell",
    "b": "a backspace",
    "e": "an escape character",
    "f": "a form feed",
    "v": "a vertical tab",
    "r": "a carriage return",
    "t": "a tab",
    "n": "a line break",
    "N": "a next-line character",
    "L": "a line separator",
    "P": "a paragraph separator",
    "_": "a no-break space",
}
_CONTROLS = str.maketrans(
    {
        "\\": "\\\\",
        "\a": r"\a",
        "\b": r"\b",
        "\x1b": r"\e",
        "\f": r"\f",
        "\v": r"\v",
        "\r": r"\r",
        "\t": r"\t",
        "\n": r"\n",
    }
)
_CURLY_QUOTED = re.compile("[\u201c\u201d\u201e].*[\u201c\u201d]|[\u2018\u2019\u201a].*[\u2018\u2019]", re.DOTALL)
_UNFINISHED = re.compile(r"\b(a|an|the|with|after|by|as|of|and|or)$")


def text_kind(key: str) -> Literal["text", "list"] | None:
    """Return whether the key takes a text, or also a list of texts. An item of a list has the key of its list."""
    if _TEXT_MAPPINGS.fullmatch(key):
        return "list" if key.startswith("cluster.sbatch.") else "text"  # sbatch joins a list with commas
    return _text_keys().get(re.sub(r"^cluster\.services\.[^.]+", "cluster.services", generic_key(key)))


@functools.cache
def _text_keys() -> dict[str, Literal["text", "list"]]:
    keys = all_keys()
    for name in ("rewards", "cluster.services"):
        keys |= dict(documented_keys(NAMED[name], f"{name}."))
    # A user's own environment may take a number under the name of a built-in one's key.
    types = {key: entry.type for key, entry in keys.items() if not key.startswith("env.")}
    texts = [key for key in types if types[key] in (str, str | None, list[str])]
    return {key: "list" if types[key] == list[str] else "text" for key in texts}


def eaten_backslash(source: str) -> str | None:
    """Say what became of a backslash that was meant as text. `source` is as it stands between double quotes."""
    for match in re.finditer(r"\\(.)(?=([A-Za-z]{0,20}))", source, re.DOTALL):
        letter, rest, start = match[1], match[2], match.start()
        if letter not in _ESCAPES:
            continue
        if letter in "tn":
            is_short = _SHORT_LATEX.match(source, start)
            is_in_formula = is_short and source.count("$", 0, start) % 2 == 1 and "$" in source[start:]
            is_mangled = bool(_LATEX.match(source, start) or is_in_formula)
        elif letter == "r":
            is_mangled = rest[:1].islower()
        else:
            is_mangled = bool(rest) or letter in "b_"
        if is_mangled:
            return f"\\{letter}{rest} became {_ESCAPES[letter]}" + (f' and "{rest}"' if rest else "")
    return None


def eaten_by_shell(argument: str) -> str | None:
    """Do the same for a text whose escapes have been applied already, as by $'...' or echo."""
    return eaten_backslash(argument.translate(_CONTROLS))


def unread_escape(key: str, text: str) -> str | None:
    """Find an escape such as \\n that was meant as a line break, but was written where escapes mean nothing."""
    is_prompt = generic_key(key) in _PROMPTS
    if key == _STOP:
        pattern = r"\\[ntr]"
    elif is_prompt and not re.search(r'[\n"`]', text):  # quotes suggest code, and a real line break that the user knows
        pattern = r"(?<=[}:.])\\n|\\n(?=\\n|[{A-Z])"
    else:
        return None
    for match in re.finditer(pattern, text):
        is_latex = any(command.match(text, match.start()) for command in (_LATEX, _SHORT_LATEX))
        if not is_latex and not re.match(r"\\r[a-z]", text[match.start() :][:3]):
            return match[0]
    return None


def is_in_curly_quotes(text: str) -> bool:
    """A word processor puts these in the place of straight quotes, and they then quote nothing."""
    return bool(_CURLY_QUOTED.fullmatch(text))


def is_cut_by_comment(key: str, text: str, rest_of_line: str) -> bool:
    """Return whether the rest of an unquoted text's line is more of the text, which YAML takes for a comment."""
    if not (comment := re.match(r"([ \t]+)#(.*)", rest_of_line)):
        return False
    gap, comment_text = comment[1], comment[2].rstrip()
    if generic_key(key) not in (*_PROMPTS, _STOP, "model.chat_template"):
        return bool(text) and len(gap) == 1 and comment_text[:1].isdigit()  # as in `name: trial #2`
    if len(gap) > 1 and text:  # set off, as a comment is
        return False
    return bool(
        re.match(r"\S|$| of\b", comment_text) or re.search(r"\{\w+\}", comment_text) or _UNFINISHED.search(text)
    )
