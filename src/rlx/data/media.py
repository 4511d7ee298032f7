"""Finds the images, audio and video of a row. The model would not get them, so such a row is refused."""

import functools
import mimetypes
import re
from typing import Any

from rlx.data.values import is_empty, structured
from rlx.records import Row

TEXT_ONLY = "rlx trains on text only, so the model would answer without it"
FILE_KEYS = {"bytes", "path"}

_COLUMN = re.compile(
    r"(image|img|video|audio)s?[ _-]?(urls?|paths?|files?|(file_?)?names?|list|bytes|base64|\d+)?", re.IGNORECASE
)
_PLACEHOLDER = re.compile(r"<(image|video|audio)[ _]?\d*>")
_CONTAINER = re.compile(r"[:/]|\.sif$")
_MAX_NAME_CHARS = 255  # longer text is the file itself, in base64


def refuse_media(row: Row) -> None:
    for name, value in row.items():
        is_nested = isinstance(value, dict | list)
        if (is_nested and holds_file(value)) or (_is_media_column(name) and _is_media(structured(value), row)):
            raise ValueError(
                f"'{name}' holds an image, audio or video. {TEXT_ONLY}. Remove such rows, or the column if the text "
                "is enough. If it holds paths for a reward to read, rename it, such as to reference_file."
            )


def holds_file(value: Any) -> bool:
    """Return whether there is a file in it as `datasets` stores one: an object with only bytes and a path."""
    if isinstance(value, dict):
        if value.keys() == FILE_KEYS and isinstance(value["bytes"], str | bytes | None):
            return not is_empty(value)
        return any(map(holds_file, value.values()))
    return isinstance(value, list) and any(map(holds_file, value))


@functools.lru_cache(maxsize=1024)
def _is_media_column(name: str) -> bool:
    return _COLUMN.fullmatch(name) is not None


def _is_media(value: Any, row: Row) -> bool:
    """Other short text is none, since `image` often names a container."""
    if is_empty(value) or isinstance(value, int | float):
        return False
    if not isinstance(value, str) or len(value) > _MAX_NAME_CHARS or value.startswith(("http:", "https:", "data:")):
        return True
    kind = mimetypes.guess_type(value.strip())[0] or ""
    is_webp = value.lower().endswith(".webp")  # which mimetypes lacks before Python 3.13
    if kind.startswith(("image/", "audio/", "video/")) or is_webp:
        return True
    return not _CONTAINER.search(value) and _PLACEHOLDER.search(str(row)) is not None
