"""Lines of text from a file, however it was compressed and encoded."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from xopen import xopen

from rlx.errors import UserError, first_line

MAX_ROW_CHARS = 16 * 2**20
MAX_EXPANSION = 200  # times a compressed file's size; text shrinks about fivefold
ANY_EXPANSION_BYTES = 64 * 2**20  # up to this size, a file may have shrunk by any factor

_COLUMNAR = (b"PAR1", b"ARROW1")
_TAR = (b"ustar\0", b"ustar  \0")
_TAR_OFFSET = 257


def lines(path: Path, *, in_pieces: bool = False) -> Iterator[str]:
    """Yield each line with its ending. One beyond the limit on a row is refused, or else comes in pieces."""
    with _unpacked(path) as binary:
        encoding = json.detect_encoding(binary.read(4))  # it tells UTF-8, UTF-16 and UTF-32 apart for any text
    number = 0
    with _unpacked(path) as binary:
        # Undecodable bytes are let through here, so that the error below can name their line.
        text = io.TextIOWrapper(binary, encoding, "surrogateescape")
        try:
            while line := text.readline(MAX_ROW_CHARS + 1):
                number += 1
                if len(line) > MAX_ROW_CHARS and not in_pieces:
                    raise UserError(f"{path}, line {number}: {too_large()}")
                if not line.isascii():
                    line.encode()  # raises if it holds an undecodable byte
                    line = line.removeprefix("\ufeff")  # files that were joined keep their marks
                yield line
        except UnicodeError:
            where = f"{path}, line {max(number, 1)}"
            raise UserError(f"{where}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def too_large() -> str:
    return f"longer than the limit of {MAX_ROW_CHARS:,} characters. Shorten or remove the row."


def check_compression(path: Path) -> None:
    """Unpack the file once without keeping anything, which is far quicker than reading a bomb's rows."""
    size = 0
    with _unpacked(path) as binary:
        while block := binary.read(2**20):
            if not size and (block.startswith(_COLUMNAR) or block.startswith(_TAR, _TAR_OFFSET)):
                raise UserError(f"{path} is a tar archive, or holds Parquet or Arrow. Unpack it, and name the result.")
            size += len(block)
            check_expansion(path, size)


def check_expansion(path: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > ANY_EXPANSION_BYTES and unpacked_bytes > MAX_EXPANSION * path.stat().st_size:
        raise UserError(
            f"{path} unpacks to more than the limit of {MAX_EXPANSION} times its size. "
            "If it really holds data, save it without compression."
        )


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    try:
        with ExitStack() as opened:
            if zipfile.is_zipfile(path):
                archive = opened.enter_context(zipfile.ZipFile(path))
                yield opened.enter_context(archive.open(_only_member(path, archive)))
            else:
                # A file that is opened by its descriptor has no name, so xopen goes by the content alone.
                file = opened.enter_context(os.fdopen(os.open(path, os.O_RDONLY), "rb"))
                yield opened.enter_context(xopen(file, "rb", threads=0))
    except UserError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise UserError(f"{path} cannot be read: {first_line(error)}. Check or replace the file.") from None


def _only_member(path: Path, archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise UserError(f"{path} is a spreadsheet. Save it as CSV.")
    if len(names) != 1:
        raise UserError(f"{path} is a zip archive of {len(names)} files. Unpack it, and name the file or the folder.")
    return names[0]
