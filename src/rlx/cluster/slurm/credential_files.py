"""This module recognises the files of a project that hold credentials, by their names or by what is in them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from rlx.config.credentials import (
    SHORTEST,
    Evidence,
    credential_spans,
    has_credential_setting,
    is_ordinary,
    issued_spans,
)

_NAME = re.compile(
    r"\.env(rc)?([._-].*)?|.*\.env|[._]netrc|\.(pgpass|npmrc|pypirc|git-credentials|htpasswd|s3cfg|boto)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.*\.(key|p12|pfx|jks|keytab|kdbx)|kubeconfig|kaggle\.json|stored_tokens"
    r"|\.(ssh|aws|azure|gnupg|kube|docker|secrets?|credentials)"
)
# These are also the names of data sets and of packages, so they count only for a small file of settings.
_LIKELY_NAME = re.compile(
    r"((.*[._-])?(credentials?|creds|password|token|api[_-]?keys?|service[_-]account)"
    r"|(client_secret|credentials)[._-][\w-]*|(.*[._-])?(openai|anthropic|wandb|hf|access|private)[_-]key"
    r"|(set[_-]?)?env(?=\.sh))(\.(json|ya?ml|toml|ini|cfg|conf|txt|sh))?"
)
# A task may have secrets too, such as the words of a game, so with these names the content has a say.
_DOUBTFUL_NAME = re.compile(r"(.*[._-])?(secrets?|passwords)(\.\w+)?|secrets[._-].*")
_FOLDER_NAMES = ("secrets", "credentials")
_GYM_SETTINGS = ("env.yaml", "env.yml")  # at the top of the project
_VALUE = re.compile(r"""(?<![^\s"',:=\[{])[^\s"',:=\[\]{}]++(?!["']? *[:=])""")
_SETTINGS_SUFFIXES = ("", ".sh", ".bash", ".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".conf", ".txt")
_MAX_SETTINGS_BYTES = 2**15  # a larger file is data, which may well speak of passwords


def is_named_for_credentials(path: Path) -> bool:
    """Return whether the name of a file or a folder suggests credentials.

    A link counts by its own name and by that of its target.
    """
    for named in {path, path.resolve()} if path.is_symlink() and path.exists() else {path}:
        name = named.name.lower()
        if _NAME.fullmatch(name) and not (named / "pyvenv.cfg").exists():  # some call their virtualenv .env
            return True
        if name in _GYM_SETTINGS and named.absolute().parent == Path.cwd():
            return True
        if _LIKELY_NAME.fullmatch(name) and _is_settings(named):
            return True
        is_doubtful = _DOUBTFUL_NAME.fullmatch(name) or named.parent.name in _FOLDER_NAMES
        if is_doubtful and _is_settings(named) and not _has_only_words(named):
            return True
    return False


def holds_credentials(path: Path, known: Sequence[str]) -> bool:
    """Return whether a small file spells out a credential. `known` are the secrets of the run."""
    text = path.read_text(encoding="utf-8", errors="replace")
    if any(secret in text for secret in known) or any(issued_spans(text)):
        return True
    if path.suffix == ".ipynb":  # its code stands in JSON's strings
        text = text.replace('\\"', '"')
    elif path.suffix != ".py" and not _is_settings(path):
        return False
    may_be_prose_or_code = path.suffix in (".txt", ".py", ".ipynb")
    return any(credential_spans(text, Evidence.LIKELY)) or (not may_be_prose_or_code and has_credential_setting(text))


def _has_only_words(path: Path) -> bool:
    """Return whether a file's values are plain words. Only in a list of them may a word have a dash or a digit."""
    if not os.access(path, os.R_OK):
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    values = [value for value in _VALUE.findall(text) if len(value) >= SHORTEST]
    is_list = "\n" in text.strip() and not re.search("[:=]", text)
    return all(map(is_ordinary, values)) and (is_list or not re.search(r"[\d-]", "".join(values)))


def _is_settings(path: Path) -> bool:
    return path.suffix.lower() in _SETTINGS_SUFFIXES and path.is_file() and path.stat().st_size <= _MAX_SETTINGS_BYTES
