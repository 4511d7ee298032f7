"""Recognises the files of a project that hold credentials, by their names or by what is in them."""

import re
from collections.abc import Sequence
from pathlib import Path

from rlx.config.credentials import credential_spans, has_credential_setting, has_issued_credential

_NAME = re.compile(
    r"\.env(rc)?([._-].*)?|.*\.env|env\.ya?ml|[._]netrc|\.(pgpass|npmrc|pypirc|git-credentials|htpasswd|s3cfg|boto)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.*\.(key|p12|pfx|jks|keytab|kdbx)|kubeconfig|kaggle\.json|stored_tokens"
    r"|\.(ssh|aws|azure|gnupg|kube|docker|secrets?|credentials)"
)
# These are also the names of data sets and of packages, so they count only for a small file of settings.
_LIKELY_NAME = re.compile(
    r"((.*[._-])?(credentials?|creds|secrets?|passwords?|token|api[_-]?keys?|service[_-]account)"
    r"|(client_secret|credentials|secrets)[._-][\w-]*|(.*[._-])?(openai|anthropic|wandb|hf|access|private)[_-]key"
    r"|(set[_-]?)?env(?=\.sh))(\.(json|ya?ml|toml|ini|cfg|conf|txt|sh))?"
)
_FOLDER_NAMES = ("secrets", "credentials")
_SETTINGS_SUFFIXES = ("", ".sh", ".bash", ".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".conf", ".txt")
_MAX_SETTINGS_BYTES = 2**15  # a larger file is data, which may well speak of passwords


def is_named_for_credentials(path: Path) -> bool:
    """For a file or a folder. A link counts by its own name and by that of its target."""
    for named in {path, path.resolve()} if path.is_symlink() and path.exists() else {path}:
        name = named.name.lower()
        if _NAME.fullmatch(name) and not (named / "pyvenv.cfg").exists():  # some call their virtualenv .env
            return True
        is_likely = _LIKELY_NAME.fullmatch(name) or named.parent.name in _FOLDER_NAMES
        if is_likely and _is_settings(named):
            return True
    return False


def holds_credentials(path: Path, known: Sequence[str]) -> bool:
    """Whether a small file spells one out. `known` are the secrets of the run."""
    text = path.read_text(encoding="utf-8", errors="replace")
    if any(secret in text for secret in known) or has_issued_credential(text):
        return True
    if path.suffix == ".py":
        return any(credential_spans(text))
    return _is_settings(path) and has_credential_setting(text)


def _is_settings(path: Path) -> bool:
    return path.suffix.lower() in _SETTINGS_SUFFIXES and path.is_file() and path.stat().st_size <= _MAX_SETTINGS_BYTES
