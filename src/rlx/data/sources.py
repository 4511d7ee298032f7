"""What `data.train` and `data.validation` may name: files, a data set on the hub, or generated tasks."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rlx.config.paths import is_hub_id, missing_path
from rlx.data.readers import Numbered, read_rows
from rlx.errors import UserError, first_line, suggest

_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".gz"}
_HUB = re.compile(r"(?P<name>[^:@/]+/[^:@/]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")


@dataclass(frozen=True)
class Part:
    """The rows of one file or one split."""

    label: str  # with a row's number after it, this says where the row stands
    rows: Numbered


def on_hub(name: str) -> bool:
    match = _HUB.fullmatch(name)
    return match is not None and is_hub_id(match["name"]) and Path(match["name"]).suffix not in {*_SUFFIXES, ".txt"}


def file_parts(name: str, key: str, is_header: Callable[[list[str]], bool]) -> Iterator[Part]:
    path = Path(name).expanduser()
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES)
    elif path.exists():
        files = [path]
    elif re.search(r"[*?[]", name):
        files = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
    else:
        raise UserError(missing_path(key, name))
    if not files:
        raise UserError(f"{key}: no data file matches {name}. Paths start from {Path.cwd()}.")
    for file in files:
        unit, rows = read_rows(file, is_header)
        yield Part(f"{file}, {unit}", rows)


def hub_part(name: str, key: str) -> Part:
    import datasets

    match = _HUB.fullmatch(name)
    assert match is not None
    try:
        splits = datasets.load_dataset(match["name"], match["config"])
    except Exception as error:  # the hub's client raises many kinds
        raise UserError(
            f"{key}: {name} is not a file, and the Hugging Face hub did not supply it: {first_line(error)}\n"
            "Check the name and the connection, or download the data and name its file."
        ) from None
    usual = ["train"] if key.endswith(".train") else ["validation", "test"]
    split = match["split"] or next((split for split in usual if split in splits), usual[0])
    if split not in splits:
        raise UserError(f"{key}: {match['name']} has no split {split}. Name one after an @. {suggest(split, splits)}")
    return Part(f"{match['name']}@{split}, row", enumerate(splits[split], 1))
