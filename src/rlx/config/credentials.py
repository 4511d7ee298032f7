"""This module recognises a credential by the name that it stands under, or by its form."""

import re
from collections.abc import Iterator
from enum import IntEnum

SHORTEST = 8  # a shorter value, such as "1", would match text that has nothing to do with it
_LONGEST_WORD = 15


class Evidence(IntEnum):
    """This is how sure it is that a value is a credential.

    To take a setting for one does harm too, so each consequence has its threshold.
    """

    NONE = 0
    POSSIBLE = 1  # it is concealed, and a resume compares its digest
    LIKELY = 2  # and a job's copy of the project does not take a file that holds it
    SURE = 3  # and it may change between two starts, as it may from LIKELY on if a variable is named for it


# These patterns are matched against a name's words, in lower case and joined by underscores.
_ISSUERS = "openai|anthropic|azure|aws|gemini|wandb|hf|hub|github|gh|gitlab|slack"
_KEY = rf"(api|access|secret|private|auth|oauth|bearer|refresh|license|subscription|{_ISSUERS})_?(key|token)"
_SURE_NAME = re.compile(
    rf"(^|_)(password|passwd|passphrase|pgpassword|authorization|basic_auth|api_?keys|{_KEY}|({_ISSUERS})_pat"
    rf"|(client|api|app|jwt|webhook|signing|{_ISSUERS})_secret|(db|database|smtp|proxy|redis)_(pass|pwd))$"
)
_NAME_IN_GAMES = re.compile(r"(^|(secret|target|hidden|correct)_)pass(word|phrase)$|^secret_(key|token)$")
_SUGGESTIVE_NAME = re.compile(rf"(^|_)(secrets?|credentials?|bearer|cookie|jwt|auth)$|(^|_){_KEY}s?(_|$)")
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|pat|pass|sig|signature)$")
_ABOUT_A_CREDENTIAL = re.compile(
    r"_(env|var|variable|name|file|path|dir|url|id|header|type|prefix|column|field|limit|count|length)$"
    r"|^(num|n|max|min|use|has|is|require|reveal|show|hide)_"
)
_MODEL_TOKEN = re.compile(
    r"(^|_)(mask|eos|bos|eot|eod|pad|unk|sep|cls|stop|start|begin|end|open|close|special|think|thinking|image|video"
    r"|audio|vision|answer|label|yes|no|true|false|first|last|next|max|min|per|turn|tool|step|response)_token$"
)
_FILE_NAME = re.compile(r"[\w./~-]+\.(json|ya?ml|toml|txt|env|pem|key)|(~|\.\.?|/[a-z]+)(/[a-z0-9_.-]+)+")
_PLACEHOLDER = re.compile(
    r"empty|none|null|true|false|dummy|unused|required|optional|string|basic|oauth2?|todo|placeholder|redacted"
    r"|change[_-]?me|not?[ _-]?(needed|used|required|set|key)|(my[_-]?)?(pass(word)?|secret|token|(api[_-]?)?key)"
    r"|(sk-|hf_|ghp_)?(your[a-z _-]*|x+|\*+|\.\.\.)|[a-z_-]+[_-]here|<.*>",
    re.IGNORECASE,
)
# Such as `$TOKEN` or `{token}`, or the name of a variable.
_TEMPLATE = re.compile(r"\$[A-Za-z_(].*|[^{]*\{.*\}.*|%\w+%?|[A-Z]+(_[A-Z]+)*_(KEY|TOKEN|SECRET|PASSWORD)")

_NAME, _SCHEME = r"(?P<name>[A-Za-z_][\w-]{0,63}+)", "(?:Bearer|Basic|Token) "
_VALUE = r"""(?P<value>[^\s'"`&;,()\[\]{}<>\\]{4,4096}+)(?![(\[{])"""
_QUOTED = rf"""(?P<quote>['"])(?:{_SCHEME})?+(?P<value>[^\s'"]{{4,4096}}+)(?P=quote)"""
_ASSIGNED = rf"""(?<![\w-]){_NAME}['"\]]{{0,2}}(?:: ?str)? ?[:=] ?"""
_HAS_DIGIT_OR_DASH = r"(?=[\w.]{0,64}[\d-])"
# Each with the most that it can prove. None matches Python that only passes a variable on: `f(token=access_token)`.
_NAMED_LITERALS = {
    re.compile(_ASSIGNED + _QUOTED): Evidence.SURE,  # code and JSON
    re.compile(rf"""(?:environ\.get|environ\.setdefault|getenv)\(['"]{_NAME}['"], ?{_QUOTED}"""): Evidence.SURE,
    re.compile(rf"""(?:(?<=[?&;'"])|(?<=[^,\s] )|^){_NAME}={_VALUE}""", re.MULTILINE): Evidence.SURE,  # URL or shell
    re.compile(rf"(?<![\w-])--{_NAME}[ =]{_VALUE}"): Evidence.SURE,
    re.compile(rf"""\$\{{oc\.env:{_NAME}, ?['"]?{_VALUE}"""): Evidence.SURE,  # the default of a variable
    re.compile(  # a header
        rf"(?<![\w-])(?=x-|api-key|[\w-]{{0,6}}authorization: ?{_SCHEME}){_NAME}: ?(?:{_SCHEME})?+{_VALUE}",
        re.IGNORECASE,
    ): Evidence.SURE,
    re.compile(rf"(?<![\w-]){_NAME}: {_HAS_DIGIT_OR_DASH}{_VALUE}"): Evidence.LIKELY,  # YAML, or prose
    # Several words may be a description, unless the last of them has a digit.
    re.compile(rf"""{_ASSIGNED}['"](?!{_SCHEME})(?P<value>(?:\w++ ){{1,8}}[^\s'"\d]*+\d[^\s'"]*+)['"]"""): (
        Evidence.LIKELY
    ),
}
# Literals whose position says what a name would, each with that name.
_UNNAMED_LITERALS = {
    re.compile(
        r"""://[^\s/:@'"\[]{0,256}+:(?P<value>[^\s/'"]{1,1024}|(?!\d*[/?])[^\s@'"]{1,256}+)@(?!sha256:)"""
    ): "url_password",
    re.compile(r"https?://(?P<value>[\w.~%+=-]{8,1024}+):?@"): "url_token",
    re.compile(rf"\bBearer {_HAS_DIGIT_OR_DASH}{_VALUE}"): "authorization",
}
_SETTING = re.compile(
    rf"""^[ \t-]*+(?:export )?{_NAME} *[:=] *(?P<quote>['"])?(?:{_SCHEME})?+"""
    r"""(?P<value>(?(quote)[^\n]{4,4096}?|[^\s'"\[{*&]\S{3,4096}+))(?(quote)(?P=quote))(?:[ \t]++#.*|[ \t\r]*+)$""",
    re.MULTILINE,
)
_ISSUED = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|AIza[\w-]{35}|wandb_v1_\w{30,}"
    r"|(?:sk|glpat|nvapi|xox[abp])-[\w-]{20,})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]{16,8192}+-----END [A-Z ]{0,20}PRIVATE KEY-----"
)


def evidence(name: str, value: str) -> Evidence:
    """Judge a value under this name. Where the name leaves doubt, as `key` does, the value decides."""
    words = "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    if not value or _ABOUT_A_CREDENTIAL.search(words) or _FILE_NAME.fullmatch(value) or is_placeholder(value):
        return Evidence.NONE
    if _NAME_IN_GAMES.search(words) and is_word(value):
        return Evidence.LIKELY
    if _SURE_NAME.search(words):
        return Evidence.SURE
    is_long = len(value) >= SHORTEST and not re.search(r"\s", value)
    is_random = is_long and not is_ordinary(value) and not value.isdigit()
    if _SUGGESTIVE_NAME.search(words):
        return Evidence.LIKELY if is_random else Evidence.POSSIBLE
    if re.search("(^|_)token$", words) and is_long and not _MODEL_TOKEN.search(words):
        if is_random:
            return Evidence.LIKELY
        if words == "token" or re.search(r"\d", value):
            return Evidence.POSSIBLE
    is_possible = is_random and len(value) >= 2 * SHORTEST and _DOUBTFUL_NAME.search(words)
    return Evidence.POSSIBLE if is_possible else Evidence.NONE


def credential_spans(text: str, least: Evidence = Evidence.POSSIBLE) -> Iterator[tuple[int, int]]:
    """Yield where a text spells out a credential: in a URL, a header, a command or code. The spans may overlap."""
    for pattern, strongest in _NAMED_LITERALS.items():
        if strongest >= least:
            yield from (match.span("value") for match in pattern.finditer(text) if _evidence_in_text(match) >= least)
    for pattern, name in _UNNAMED_LITERALS.items():
        for match in pattern.finditer(text):
            if not _TEMPLATE.fullmatch(match["value"]) and evidence(name, match["value"]) >= least:
                yield match.span("value")
    yield from issued_spans(text)


def issued_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where a text holds a private key, or a token in the form of a well-known service.

    `sk-learn-...` is none.
    """
    for match in _ISSUED.finditer(text):
        has_random_part = not all(map(is_ordinary, re.findall(r"[A-Za-z0-9]{10,}", match[0])))
        if (has_random_part or match[0].startswith("-")) and not is_placeholder(match[0]):
            yield match.span()


def has_credential_setting(text: str) -> bool:
    """Return whether a file of settings, in which a value needs no quotes, sets a credential."""
    return any(_evidence_in_text(match) >= Evidence.LIKELY for match in _SETTING.finditer(text))


def is_placeholder(value: str) -> bool:
    """Return whether a value is a placeholder such as `EMPTY`, `not-needed`, `YOUR-TOKEN` or `<token>`."""
    return bool(_PLACEHOLDER.fullmatch(value))


def is_word(value: str) -> bool:
    """Return whether it is spelled like one plain word, which any text might hold by chance."""
    return value.isalpha() and len(value) <= _LONGEST_WORD and value in (value.lower(), value.upper(), value.title())


def is_ordinary(value: str) -> bool:
    """Return whether it is made of words and short tags, as `gsm8k_train_v1` or `FinalAnswer:` is."""
    parts = re.split(r"[\s_.:/|<>\[\]'-]|(?<=[a-z]{2})(?=[A-Z][a-z]{2})", value)
    return all(re.fullmatch(r"\w{0,5}", part) or is_word(re.sub(r"\d{1,5}$", "", part)) for part in parts)


def _evidence_in_text(match: re.Match[str]) -> Evidence:
    """Judge a named value in a text. A short value counts only with a digit, under a name that leaves no doubt."""
    if _TEMPLATE.fullmatch(value := match["value"]):
        return Evidence.NONE
    found = evidence(match["name"], value)
    return found if len(value) >= SHORTEST or (found is Evidence.SURE and re.search(r"\d", value)) else Evidence.NONE
