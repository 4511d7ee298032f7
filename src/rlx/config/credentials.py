"""Recognises a credential by the name that it stands under, or by its form."""

import re
from collections.abc import Iterator

SHORTEST = 8  # a shorter value, such as "1", would match text that has nothing to do with it

# These patterns are matched against a name's words, in lower case and joined by underscores.
_ISSUERS = "openai|anthropic|azure|aws|gemini|wandb|hf|hub|github|gh|gitlab"
_SURE_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|secrets?|credentials?|authorization|bearer|cookie|jwt|basic_auth)$"
    rf"|(^|_)((api|access|secret|private|auth|license|subscription|{_ISSUERS})_?(key|token)s?)(_|$)"
    rf"|(^|_)(({_ISSUERS})_pat|(db|database|smtp|proxy|redis)_(pass|pwd))$|^pgpassword$"
)
_ABOUT_A_CREDENTIAL = re.compile(r"_(env|var|variable|name|file|path|dir|url|id|header|type|prefix|column|field)$")
_MODEL_TOKEN = re.compile(
    r"(^|_)(mask|eos|bos|eot|eod|pad|unk|sep|cls|stop|start|begin|end|open|close|special|think|thinking|image|video"
    r"|audio|vision|answer|label|yes|no|true|false|first|last|next|max|min|per|turn|tool|step|response)_token$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|pat|pass|auth|sig|signature)$")
_FILE_NAME = re.compile(r"[\w./~-]+\.(json|ya?ml|toml|txt|env|pem|key)")

_NAME, _VALUE = r"(?P<name>[A-Za-z_][\w-]{0,63}+)", r"(?P<value>[\w.~+/=@%!-]{8,4096}+)"
_QUOTED = r"""(?P<quote>['"])(?:(?:Bearer|Basic|Token) )?(?P<value>[^\s'"]{8,4096}+)(?P=quote)"""
# None of these matches Python that only passes a variable on, as in `f(token=access_token)`.
_NAMED_LITERALS = [
    re.compile(rf"""(?<![\w-]){_NAME}['"\]]{{0,2}}(?:: ?str)? ?[:=] ?{_QUOTED}"""),  # code and JSON
    re.compile(rf"""(?:environ\.get|environ\.setdefault|getenv)\(['"]{_NAME}['"], ?{_QUOTED}"""),
    re.compile(rf"""(?:(?<=[?&;'"])|(?<=[^,\s] )|^){_NAME}={_VALUE}""", re.MULTILINE),  # a query, or the shell
    re.compile(rf"(?<![\w-])--{_NAME}[ =]{_VALUE}"),
    re.compile(rf"(?<![\w-]){_NAME}: (?=[\w.]{{0,64}}[\d-]){_VALUE}"),  # a header, or YAML
    re.compile(rf"""\$\{{oc\.env:{_NAME}, ?['"]?{_VALUE}"""),  # the default of a variable
]
_SETTING = re.compile(rf"^[ \t-]*+{_NAME} *[:=] *{_VALUE}[ \t\r]*(?:#.*)?$", re.MULTILINE)
_URL_PASSWORD = re.compile(r"://[^\s/:@'\"]{0,256}+:(?P<value>[^\s/'\"]{1,1024})@")
_BEARER = re.compile(rf"\bBearer (?=[\w.]{{0,64}}[\d-]){_VALUE}")
_ISSUED = re.compile(
    r"(?<![\w-])(?:sk-(?=[\w-]{0,64}\d)[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|(?:glpat|nvapi|xox[abp])-[\w-]{20,}|AIza[\w-]{35}|wandb_v1_\w{30,})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]{16,8192}+-----END [A-Z ]{0,20}PRIVATE KEY-----"
)


def is_credential(name: str, value: str) -> bool:
    """Whether a value under this name is one. Where the name leaves doubt, as `key` does, the value decides."""
    words = "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    if not value or _ABOUT_A_CREDENTIAL.search(words) or _FILE_NAME.fullmatch(value):
        return False
    if _SURE_NAME.search(words):
        return True
    is_one_word = bool(re.fullmatch(r"[\w.~+/=:-]+", value, re.ASCII))
    if re.search("(^|_)token$", words):
        return is_one_word and len(value) >= SHORTEST and not _MODEL_TOKEN.search(words)
    looks_random = is_one_word and len(value) >= 2 * SHORTEST and bool(re.search(r"\d", value))
    return looks_random and bool(_DOUBTFUL_NAME.search(words))


def credential_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where a text spells out a credential: in a URL, a header, a command or code. The spans may overlap."""
    for pattern in (*_NAMED_LITERALS, _URL_PASSWORD, _BEARER):
        for match in pattern.finditer(text):
            name = match.groupdict().get("name")
            if not _is_placeholder(match["value"]) and (name is None or is_credential(name, match["value"])):
                yield match.span("value")
    yield from (match.span() for match in _ISSUED.finditer(text))


def has_credential_setting(text: str) -> bool:
    """For a file of settings, in which a value needs no quotes."""
    settings = _SETTING.finditer(text)
    return any(is_credential(match["name"], match["value"]) for match in settings) or any(credential_spans(text))


def has_issued_credential(text: str) -> bool:
    """Whether the text holds a private key, or a token in the form of a well-known service."""
    return bool(_ISSUED.search(text))


def _is_placeholder(value: str) -> bool:
    """Such as `$TOKEN`, `{token}` or `<token>`, or the name of a variable."""
    return bool(re.fullmatch(r"\$\w+|.*\{.*\}.*|<.*>|%\w+%?|[A-Z]+(_[A-Z]+)*_(KEY|TOKEN|SECRET|PASSWORD)", value))
