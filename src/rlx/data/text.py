"""Lines of text from a file, however it was compressed and encoded."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from rlx.errors import UserError

MAX_ROW_CHARS = 16 * 2**20


def lines(path: Path, *, in_pieces: bool = False) -> Iterator[str]:
    """Each line with its ending. One beyond the limit on a row is refused, or else comes in pieces."""
    number = 0
    try:
        with path.open("rb") as file:
            compressed = file.peek(2).startswith(b"\x1f\x8b")
            binary = io.BufferedReader(gzip.GzipFile(fileobj=file)) if compressed else file
            # Undecodable bytes are let through here, so that the error below can name their line.
            with io.TextIOWrapper(binary, _encoding(binary.peek(4)[:4]), "surrogateescape") as text:
                while line := text.readline(MAX_ROW_CHARS + 1):
                    number += 1
                    if len(line) > MAX_ROW_CHARS and not in_pieces:
                        raise UserError(f"{path}, line {number}: {too_large()}")
                    if not line.isascii():
                        line.encode()
                        line = line.removeprefix("\ufeff")  # files that were joined keep their marks
                    yield line
    except UnicodeError:
        raise UserError(f"{path}, line {max(number, 1)}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read past line {number}: {error}. Check or replace the file.") from None


def too_large() -> str:
    return f"longer than the limit of {MAX_ROW_CHARS:,} characters. Shorten or remove the row."


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head[:2].count(0) == 1:  # UTF-16 without a mark: the first character is all but always ASCII
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8"
