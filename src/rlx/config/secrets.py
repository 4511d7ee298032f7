"""This module keeps secrets out of all that is saved or shown.

The check of a config finds its secrets and calls `Secrets.activate`. From then on, `concealed` removes them.
"""

import copy
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from rlx.config.credentials import SHORTEST, Evidence, credential_spans, evidence, is_placeholder, is_word
from rlx.errors import RunError
from rlx.terminal import escape_uncaught_errors

T = TypeVar("T")
KeyPath = tuple[Any, ...]  # the names and the indices that lead to a value

SECRET_NAME = r"\w*(?:KEY|TOKEN|SECRET|PASSWORD)"
REFERENCE = r"\$\{oc\.env:(\w+)\}"
CONCEALED = "%CONCEALED%"  # stands for a secret that no variable holds; Hydra reads it without quotes

# The variable by which a run's workers and its Slurm job learn what to conceal.
_INHERITED = "RLX_SECRETS_FOUND"
# Keys whose values are names of things, although some end in "key" or "token".
_NAMING_KEY = re.compile(
    r"(recipe|algorithm|policy|generation|env|cluster|logger|.*_target_|(reward|plug-in) imports\..*|rlx\.given\..*"
    r"|run\.(name|dir|callbacks)|model\.(name|tokenizer|mask_token)|checkpoint\.metric|env\.reward|rewards\.[^.]+\.function"
    r"|data\.(sources\.[^.]+\.)?(train|validation|\w+_key))(\.\d+)*"
)
_SCHEME = re.compile(r"(?:Bearer|Basic|Token) +", re.IGNORECASE)
_WITH_DEFAULT = re.compile(r"""\$\{oc\.env:(\w+), *['"]?([^${}]*?)['"]?\}""")


@dataclass(frozen=True)
class Interpolated:
    """This is a value of the config that came from `oc.env`."""

    value: Any
    written: str


@dataclass(frozen=True)
class Secrets:
    """This is what one config has to conceal, besides the values of the variables that are named like secrets."""

    interpolated: dict[str, Interpolated] = field(default_factory=dict)  # by dotted key
    literals: list[str] = field(default_factory=list)  # what may be credentials in the config
    sure_literals: list[str] = field(default_factory=list)  # those of them that leave no doubt
    private_variables: list[str] = field(default_factory=list)  # the config reads them, and messages hide their values
    public_variables: list[str] = field(default_factory=list)  # named like secrets, but they hold a name in the config
    common_words: list[str] = field(default_factory=list)  # secrets that the config also has as words of a text

    @classmethod
    def of(cls, values: Mapping[str, Any], written: Mapping[str, str] | None = None, names: Iterable[str] = ()) -> Self:
        """Find a config's secrets.

        `values` are resolved, and flat or nested. `written` has the text of each key that reads a variable.

        `names` are texts that are known to be no secrets, as the names in `values` are.
        """
        written = written or {}
        everything = {dotted(key_path): value for key_path, value in _walk(values)}
        texts = {key: value for key, value in everything.items() if isinstance(value, str)}
        names = [*names, *(text for key, text in texts.items() if _NAMING_KEY.fullmatch(key))]
        variables = _secret_variables()
        public = [name for name, value in variables.items() if _is_name(value, names)]
        defaults = [(key, default) for key, text in written.items() for _, default in _WITH_DEFAULT.findall(text)]
        searched = [*texts.items(), *defaults]
        literals = [secret for secret in _literals(searched, Evidence.POSSIBLE) if not _is_name(secret, names)]
        sure = [secret for secret in _literals(searched, Evidence.SURE) if not _is_name(secret, names)]
        # A value that also stands in other text is no secret, and to replace it would garble that text.
        plain = [text for key, text in texts.items() if key not in written or _is_run_name_or_path(key, text)]
        read = {name for text in written.values() for name in re.findall(r"oc\.env: *(\w+)", text)}
        private = [name for name in sorted(read) if _may_be_secret(os.environ.get(name, ""), [str(Path.cwd()), *plain])]
        common = [
            word
            for word in filter(is_word, [*literals, *variables.values()])
            if any(word in _with_spans_replaced(text, {}) for text in plain if word in text and word != text)
        ]
        interpolated = {key: Interpolated(everything[key], text) for key, text in written.items() if key in everything}
        return cls(interpolated, literals, sure, private, public, common)

    @classmethod
    def active(cls) -> Self:
        return cls(_interpolated, **json.loads(os.environ.get(_INHERITED, "{}")))

    def activate(self) -> None:
        """Make these the secrets of this process, and of the processes that it starts."""
        global _interpolated
        _interpolated = self.interpolated
        os.environ[_INHERITED] = json.dumps({name: part for name, part in vars(self).items() if name != "interpolated"})

    def with_those_in(self, code: str) -> Self:
        """Return these secrets, with those that a piece of source code spells out."""
        found = _literals([("", code)], Evidence.POSSIBLE)
        sure = _literals([("", code)], Evidence.SURE)
        return replace(
            self,
            literals=sorted({*self.literals, *(secret for secret in found if not is_word(secret))}),
            sure_literals=sorted({*self.sure_literals, *sure}),
        )

    def concealed(self, value: T, least: Evidence = Evidence.POSSIBLE) -> T:
        """Return a safe copy.

        A text is taken for a message, and anything else for a config or for some of its dotted keys.
        """
        if isinstance(value, str):
            return self._concealed_message(value)  # type: ignore[return-value]
        stand_ins = self._stand_ins(least)
        # A plain word is a secret only as a whole value, or where a credential stands.
        conceal_text = _text_concealer(stand_ins, [secret for secret in stand_ins if not is_word(secret)], least)

        def conceal(key_path: KeyPath, item: Any) -> Any:
            key = dotted(key_path)
            if (written := self._as_written(key, item)) is not None:
                return conceal_text(_without_default(key, written))
            text = str(item) if type(item) is int else item  # a password may be all digits
            if not isinstance(text, str):
                return item
            if secret := _credential_at(key, text, least):
                return text.removesuffix(secret) + stand_ins.get(secret, CONCEALED)
            if not isinstance(item, str):
                return item
            return stand_ins.get(item) or conceal_text(item)

        return map_values(value, conceal)

    def written_above(self, key: str) -> str | None:
        """Return the text of the mapping that holds this key, if all of that came from a variable."""
        return next((source.written for name, source in self.interpolated.items() if key.startswith(f"{name}.")), None)

    def credentials(self) -> list[str]:
        """Return the values that no file holds by chance."""
        numbered = [
            value for name, value in _secret_variables().items() if evidence(name, value) and re.search(r"\d", value)
        ]
        sure = self._stand_ins(Evidence.SURE)
        return [secret for secret in self._stand_ins() if secret in sure or secret in numbered]

    def _concealed_message(self, message: str) -> str:
        private = {os.environ[name]: _reference(name) for name in self.private_variables if name in os.environ}
        secrets = private | self._stand_ins()
        stand_ins = {spelling: stand_in for secret, stand_in in secrets.items() for spelling in _spellings(secret)}
        conceal = _text_concealer(stand_ins, [secret for secret in stand_ins if secret not in self.common_words])
        return _command.join(map(conceal, message.split(_command))) if _command else conceal(message)

    def _stand_ins(self, least: Evidence = Evidence.POSSIBLE) -> dict[str, str]:
        """Return what is saved instead of each secret: a reference to a variable that holds it, if any does."""
        literals, named = self.literals, _secret_variables()
        if least is Evidence.SURE:  # a setting may equal a plain word by chance, whatever else that word is
            literals = [secret for secret in self.sure_literals if not is_word(secret)]
            named = {name: value for name, value in named.items() if _is_sure_variable(name, value)}
        holders = [*((name, value) for name, value in os.environ.items() if value in literals), *named.items()]
        references = {value: _reference(name) for name, value in holders if name not in self.public_variables}
        return dict.fromkeys(literals, CONCEALED) | references

    def _as_written(self, key: str, value: Any) -> str | None:
        if not (source := self.interpolated.get(key)):
            return None
        if value == source.value:
            return source.written
        if isinstance(value, str) and value.startswith(f"{source.value}/"):  # the name or folder of a sweep's member
            return source.written + value.removeprefix(str(source.value))
        return None


_interpolated: dict[str, Interpolated] = {}
_command = ""


def exempt_from_concealing(command: str) -> None:
    """Messages leave this command as it is. It was built without secrets, and a replacement would break its quoting."""
    global _command
    _command = command


def concealed(value: T) -> T:
    """Return a copy of a message or of a config that is safe to save and to show."""
    return Secrets.active().concealed(value)


def revealed(value: T) -> T:
    """Return a copy with the secrets that it refers to by their variables."""
    reference = re.compile(rf"\$\{{oc\.env:({SECRET_NAME})\}}")
    return map_texts(value, lambda text: reference.sub(lambda match: os.environ.get(match[1], match[0]), text))


@contextmanager
def concealing_errors() -> Iterator[None]:
    """Conceal secrets in errors. An error may quote the config, or the answer of a server that was sent a secret."""
    try:
        yield
    except RunError as error:
        error.args = (concealed(str(error)),)
        raise


def conceal_tracebacks() -> None:
    """Conceal secrets in the traceback of an unexpected error. A program's entry point calls this."""
    escape_uncaught_errors(concealed)


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable is named like a secret."""
    if len(value) < SHORTEST or is_placeholder(value):
        return False
    return bool(re.fullmatch(SECRET_NAME, name) or evidence(name, value))


def _secret_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if is_secret(name, value)}


def _is_sure_variable(name: str, value: str) -> bool:
    """`SPLIT_KEY=train_hard_v1` is named like a secret too, and so is a `CACHE_KEY` that holds a hash."""
    return evidence(name, value) >= Evidence.LIKELY and not is_word(value)


def _reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _literals(texts: Iterable[tuple[str, str]], least: Evidence) -> list[str]:
    """Return the credentials in these keys' texts that are long enough to be looked for elsewhere."""
    found = {
        secret
        for key, text in texts
        for secret in (_credential_at(key, text, least), *(text[slice(*at)] for at in credential_spans(text, least)))
    }
    return sorted(secret for secret in found if len(secret) >= SHORTEST)


def _credential_at(key: str, text: str, least: Evidence = Evidence.POSSIBLE) -> str:
    """Return the secret part of a key's value, if the key names a credential. Otherwise it is empty."""
    scheme = _SCHEME.match(text)
    secret = text[scheme.end() :] if scheme else text
    if _NAMING_KEY.fullmatch(key) or secret == CONCEALED or "${oc.env:" in secret:
        return ""
    *sections, name = re.sub(r"(\.\d+)+$", "", key).split(".")
    if sections[:1] in (["rewards"], ["data"], ["cluster"]):  # the user names their entries, perhaps `secrets`
        sections = sections[2 if sections[0] == "rewards" else 3 :]
    names = [name, *({"credentials", "secrets", "api_keys"} & set(sections))]
    return secret if any(evidence(each, secret) >= least for each in names) else ""


def _without_default(key: str, written: str) -> str:
    """Under a key that names a credential, the default in `${oc.env:NAME,DEFAULT}` is one."""
    return _WITH_DEFAULT.sub(lambda match: _reference(match[1]) if _credential_at(key, match[2]) else match[0], written)


def _is_name(value: str, names: list[str]) -> bool:
    """Return whether it is one of the names, a folder in one, or a plain word in one."""
    return any(value == name or value in name.split("/") or (value.isalpha() and value in name) for name in names)


def _is_run_name_or_path(key: str, text: str) -> bool:
    """Messages and printed commands have to name these in full, whatever variables went into them."""
    return key in ("run.dir", "run.name") or _exists(text)


def _exists(path: str) -> bool:
    return os.path.exists(path)  # noqa: PTH110  # unlike Path's, it takes a text that is too long for a path


def _may_be_secret(value: str, plain_texts: list[str]) -> bool:
    if len(value) < SHORTEST or re.fullmatch(r"[\d.eE+-]+", value) or any(value in text for text in plain_texts):
        return False
    return not _exists(value)


def _spellings(secret: str) -> list[str]:
    """Return the spellings of a secret. An error may quote it as Python or JSON would, or only some of its lines."""
    lines = [line for line in map(str.strip, secret.splitlines()) if len(line) >= SHORTEST]
    return [secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *lines]


def _text_concealer(
    stand_ins: dict[str, str], anywhere: list[str], least: Evidence = Evidence.POSSIBLE
) -> Callable[[str], str]:
    """Return a function that replaces the secrets `anywhere`, and whatever stands where a credential does."""
    longest_first = sorted(anywhere, key=len, reverse=True)
    # A secret that is a plain word must not be found within other words. References are matched to pass over them.
    patterns = [rf"(?<![a-z]){secret}(?![a-z])" if secret.isalpha() else re.escape(secret) for secret in longest_first]
    known = re.compile("|".join([r"\$\{oc\.env:\w+", *patterns]))
    return lambda text: _with_spans_replaced(
        known.sub(lambda match: stand_ins.get(match[0], match[0]), text), stand_ins, least
    )


def _with_spans_replaced(text: str, stand_ins: dict[str, str], least: Evidence = Evidence.POSSIBLE) -> str:
    pieces, position = [], 0
    for start, end in sorted(credential_spans(text, least)):
        if start >= position:
            pieces += [text[position:start], stand_ins.get(text[start:end], CONCEALED)]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def dotted(key_path: KeyPath) -> str:
    """Return the key as a recipe has it, where the arguments of a user's class stand beside the other keys."""
    return ".".join(str(name) for name in key_path if name != "extra_arguments")


def _walk(value: Any) -> list[tuple[KeyPath, Any]]:
    found = []

    def note(key_path: KeyPath, item: Any) -> Any:
        found.append((key_path, item))
        return item

    map_values(value, note)
    return found


def map_values(value: Any, change: Callable[[KeyPath, Any], Any], key_path: KeyPath = ()) -> Any:
    """Return a copy in which `change` has seen each dataclass, mapping, list and value, from the outside in.

    What `change` replaces is not looked into.
    """
    if (changed := change(key_path, value)) is not value:
        return changed
    if isinstance(value, list):
        return [map_values(item, change, (*key_path, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: map_values(item, change, (*key_path, name)) for name, item in value.items()}
    if is_dataclass(value):
        members = {name: map_values(item, change, (*key_path, name)) for name, item in vars(value).items()}
        value = copy.copy(value)
        vars(value).update(members)
    return value


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy with every string changed."""
    return map_values(value, lambda _, item: change(item) if isinstance(item, str) else item)
