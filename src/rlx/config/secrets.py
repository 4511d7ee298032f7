"""Keeps secrets out of all that is saved or shown.

The check of a config finds its secrets and calls `Secrets.activate`. From then on, `concealed` removes them.
"""

import copy
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from rlx.config.credentials import SHORTEST, credential_spans, is_credential
from rlx.errors import RunError
from rlx.terminal import escape_uncaught_errors

T = TypeVar("T")
Place = tuple[Any, ...]  # the names and the indices that lead to a value

SECRET_NAME = r"\w*(?:KEY|TOKEN|SECRET|PASSWORD)"
REFERENCE = r"\$\{oc\.env:(\w+)\}"
CONCEALED = "%CONCEALED%"  # stands for a secret that no variable holds; Hydra reads it without quotes

# The variable by which a run's workers and its Slurm job learn what to conceal.
_INHERITED = "RLX_SECRETS_FOUND"
# Keys whose values are names of things, although some end in "key" or "token".
_NAMING_KEY = re.compile(
    r"(recipe|algorithm|policy|generation|env|cluster|logger|.*_target_|reward imports\..*"
    r"|run\.(name|dir)|model\.(name|tokenizer|mask_token)|checkpoint\.metric|env\.reward|rewards\.[^.]+\.function"
    r"|data\.(sources\.[^.]+\.)?(train|validation|\w+_key))(\.\d+)*"
)
_SCHEME = re.compile(r"(?:Bearer|Basic|Token) +", re.IGNORECASE)


@dataclass(frozen=True)
class Interpolated:
    """A value of the config that came from `oc.env`."""

    value: Any
    written: str


@dataclass(frozen=True)
class Secrets:
    """What one config has to conceal, besides the values of the variables that are named like secrets."""

    interpolated: dict[str, Interpolated] = field(default_factory=dict)  # by dotted key
    literals: list[str] = field(default_factory=list)  # the credentials in the config
    private_variables: list[str] = field(default_factory=list)  # the config reads them, and messages hide their values
    public_variables: list[str] = field(default_factory=list)  # named like secrets, but they hold a name in the config

    @classmethod
    def of(cls, values: Mapping[str, Any], written: Mapping[str, str] | None = None, names: Iterable[str] = ()) -> Self:
        """`values` are resolved, and flat or nested. `written` has the text of each key that reads a variable.

        `names` are texts that are known to be no secrets, as the names in `values` are.
        """
        written = written or {}
        everything = {dotted(place): value for place, value in _walk(values)}
        texts = {key: value for key, value in everything.items() if isinstance(value, str)}
        names = [*names, *(text for key, text in texts.items() if _NAMING_KEY.fullmatch(key))]
        public = [name for name, value in os.environ.items() if is_secret(name, value) and _is_name(value, names)]
        literals = {
            secret
            for key, text in texts.items()
            for secret in (_credential_at(key, text), *(text[start:end] for start, end in credential_spans(text)))
            if len(secret) >= SHORTEST and not _is_name(secret, names)
        }
        # A value that also stands in other text is no secret, and to replace it would garble that text.
        plain = [str(Path.cwd()), *(text for key, text in texts.items() if key not in written)]
        read = {name for text in written.values() for name in re.findall(r"oc\.env: *(\w+)", text)}
        private = [name for name in sorted(read) if _may_be_secret(os.environ.get(name, ""), plain)]
        interpolated = {key: Interpolated(everything[key], text) for key, text in written.items() if key in everything}
        return cls(interpolated, sorted(literals), private, public)

    @classmethod
    def active(cls) -> Self:
        return cls(_interpolated, *json.loads(os.environ.get(_INHERITED, "[]")))

    def activate(self) -> None:
        """Make these the secrets of this process, and of the processes that it starts."""
        global _interpolated
        _interpolated = self.interpolated
        os.environ[_INHERITED] = json.dumps([self.literals, self.private_variables, self.public_variables])

    def concealed(self, value: T) -> T:
        """A text is taken for a message, and anything else for a config or for some of its dotted keys."""
        stand_ins = self._stand_ins()
        if isinstance(value, str):
            private = {os.environ[name]: _reference(name) for name in self.private_variables if name in os.environ}
            return _text_concealer(private | stand_ins)(value)  # type: ignore[return-value]
        conceal_text = _text_concealer(stand_ins)

        def conceal(place: Place, item: Any) -> Any:
            key = dotted(place)
            if (written := self._as_written(key, item)) is not None:
                return conceal_text(_without_default(key, written))
            text = str(item) if type(item) is int else item  # a password may be all digits
            if not isinstance(text, str):
                return item
            if secret := _credential_at(key, text):
                return text.removesuffix(secret) + stand_ins.get(secret, CONCEALED)
            return conceal_text(item) if isinstance(item, str) else item

        return map_places(value, conceal)

    def credentials(self) -> list[str]:
        """The values that are secret beyond doubt, wherever they stand."""
        named = [value for name, value in os.environ.items() if len(value) >= SHORTEST and is_credential(name, value)]
        return [secret for secret in self._stand_ins() if secret in self.literals or secret in named]

    def _stand_ins(self) -> dict[str, str]:
        """What is saved in the place of each secret: a reference to a variable that holds it, if there is one."""
        variables = {name: value for name, value in os.environ.items() if name not in self.public_variables}
        return (
            dict.fromkeys(self.literals, CONCEALED)
            | {value: _reference(name) for name, value in variables.items() if value in self.literals}
            | {value: _reference(name) for name, value in variables.items() if is_secret(name, value)}
        )

    def _as_written(self, key: str, value: Any) -> str | None:
        if not (source := self.interpolated.get(key)):
            return None
        if value == source.value:
            return source.written
        if isinstance(value, str) and value.startswith(f"{source.value}/"):  # the name or folder of a sweep's member
            return source.written + value.removeprefix(str(source.value))
        return None


_interpolated: dict[str, Interpolated] = {}


def concealed(value: T) -> T:
    """A copy of a message or of a config that is safe to save and to show."""
    return Secrets.active().concealed(value)


def revealed(value: T) -> T:
    """A copy with the secrets that it refers to by their variables. Hydra does not resolve a site profile."""
    reference = re.compile(rf"\$\{{oc\.env:({SECRET_NAME})\}}")
    return map_texts(value, lambda text: reference.sub(lambda match: os.environ.get(match[1], match[0]), text))


@contextmanager
def concealing_errors() -> Iterator[None]:
    """An error may quote the config, or the answer of a server that was sent a secret."""
    try:
        yield
    except RunError as error:
        error.args = (concealed(str(error)),)
        raise


def conceal_tracebacks() -> None:
    """For a program's entry point: the same for the traceback of an unexpected error."""
    escape_uncaught_errors(concealed)


def is_secret(name: str, value: str) -> bool:
    """Whether a variable is named like a secret."""
    return len(value) >= SHORTEST and (bool(re.fullmatch(SECRET_NAME, name)) or is_credential(name, value))


def _reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _credential_at(key: str, text: str) -> str:
    """The secret part of a key's value, if the key names a credential. Otherwise it is empty."""
    secret = text[scheme.end() :] if (scheme := _SCHEME.match(text)) else text
    if _NAMING_KEY.fullmatch(key) or secret == CONCEALED or "${oc.env:" in secret:
        return ""
    *sections, name = re.sub(r"(\.\d+)+$", "", key).split(".")
    if sections[:1] in (["rewards"], ["data"], ["cluster"]):  # the user names their entries, perhaps `secrets`
        sections = sections[2 if sections[0] == "rewards" else 3 :]
    is_listed = bool({"credentials", "secrets", "api_keys"} & set(sections))
    return secret if is_listed or is_credential(name, secret) else ""


def _without_default(key: str, written: str) -> str:
    """Under a key that names a credential, the default in `${oc.env:NAME,DEFAULT}` is one."""

    def shortened(match: re.Match[str]) -> str:
        default = match[2].strip("'\" ")
        return _reference(match[1]) if default != "null" and _credential_at(key, default) else match[0]

    return re.sub(r"\$\{oc\.env:(\w+),([^${}]*)\}", shortened, written)


def _is_name(value: str, names: list[str]) -> bool:
    """Whether it is one of the names, a folder in one, or a plain word in one."""
    is_word = value.isalpha()
    return any(value == name or value in name.split("/") or (is_word and value in name) for name in names)


def _may_be_secret(value: str, plain_texts: list[str]) -> bool:
    if len(value) < SHORTEST or re.fullmatch(r"[\d.eE+-]+", value) or any(value in text for text in plain_texts):
        return False
    return not os.path.exists(value)  # noqa: PTH110  # unlike Path's, it takes a text that is too long for a path


def _text_concealer(stand_ins: dict[str, str]) -> Callable[[str], str]:
    longest_first = sorted(stand_ins, key=len, reverse=True)
    # A secret that is a plain word must not be found within other words. References are matched to pass over them.
    patterns = [rf"(?<![a-z]){secret}(?![a-z])" if secret.isalpha() else re.escape(secret) for secret in longest_first]
    known = re.compile("|".join([r"\$\{oc\.env:\w+", *patterns]))

    def conceal(text: str) -> str:
        text = known.sub(lambda match: stand_ins.get(match[0], match[0]), text)
        pieces, position = [], 0
        for start, end in sorted(credential_spans(text)):
            if start >= position:
                pieces += [text[position:start], CONCEALED]
            position = max(position, end)
        return "".join([*pieces, text[position:]])

    return conceal


def dotted(place: Place) -> str:
    """The key as a recipe has it, where the arguments of a user's class stand beside the other keys."""
    return ".".join(str(name) for name in place if name != "own_arguments")


def _walk(value: Any) -> list[tuple[Place, Any]]:
    found = []

    def note(place: Place, item: Any) -> Any:
        found.append((place, item))
        return item

    map_places(value, note)
    return found


def map_places(value: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """A copy in which `change` has seen each value, through dataclasses, mappings and lists, from the outside in.

    What `change` replaces is not looked into.
    """
    if (changed := change(place, value)) is not value:
        return changed
    if isinstance(value, list):
        return [map_places(item, change, (*place, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: map_places(item, change, (*place, name)) for name, item in value.items()}
    if is_dataclass(value):
        members = {name: map_places(item, change, (*place, name)) for name, item in vars(value).items()}
        vars(value := copy.copy(value)).update(members)
    return value


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with every string changed."""
    return map_places(value, lambda _, item: change(item) if isinstance(item, str) else item)
