"""What `data.train` and `data.validation` may name: files, a saved data set, one on the hub, or rows from Python."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlx.config.paths import is_hub_id, missing_path
from rlx.data import folders
from rlx.data.raw_rows import RawRows
from rlx.data.readers import read_file
from rlx.data.tables import IsHeader
from rlx.data.values import as_json
from rlx.errors import UserError, first_line, suggest

_HUB = re.compile(r"(?P<name>[^:@/]+/[^:@/]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")


def on_hub(name: str) -> bool:
    match = _HUB.fullmatch(name)
    if match is None or Path(match["name"]).suffix.lower() in {*folders.SUFFIXES, ".txt"}:
        return False
    return is_hub_id(match["name"])


def read_files(name: str, key: str, is_header: IsHeader, *, select_split: bool) -> Iterator[RawRows]:
    path = Path(name).expanduser()
    if _is_saved_dataset(path):
        yield _read_saved_dataset(path, key)
        return
    files, skipped = _files(path, key, name)
    if not files:
        raise UserError(f"{key}: no data file matches {name}. Paths start from {Path.cwd()}.")
    chosen = folders.of_split(files, key.rpartition(".")[2]) if select_split else files
    notes = [f"{file} (another split)" for file in sorted(set(files) - set(chosen))]
    notes += [f"{entry}/" if entry.is_dir() else str(entry) for entry in skipped]
    for file, short_name in zip(chosen, folders.names_of(chosen), strict=True):
        yield replace(read_file(file, is_header), name=short_name, skipped=notes)


def _files(path: Path, key: str, name: str) -> tuple[list[Path], list[Path]]:
    """Return the files that the name stands for, and what is passed over."""
    if path.is_dir():
        try:
            return folders.files_in(path)
        except OSError as error:
            raise UserError(f"{key}: {error.filename} cannot be read: {error.strerror}.") from None
    if path.exists():
        return [path], []
    if not re.search(r"[*?[]", name):
        raise UserError(missing_path(key, name))
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = [match for match in matches if match.is_file()]
    entered = {parent for file in files for parent in file.parents}
    return files, [match for match in matches if not match.is_file() and match not in entered]


def _is_saved_dataset(path: Path) -> bool:
    is_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_one_split or (path / "dataset_dict.json").is_file()


def _read_saved_dataset(path: Path, key: str) -> RawRows:
    """Return the rows in a folder that `save_to_disk` wrote."""
    import datasets

    from rlx.data.arrow import read_dataset

    try:
        saved = datasets.load_from_disk(str(path))
    except Exception as error:  # the library raises many kinds
        raise UserError(f"{key}: {path} is a damaged data set: {first_line(error)}. Save it again.") from None
    if not isinstance(saved, dict):
        return read_dataset(f"{path}, row", saved)
    if (split := _usual_split(saved, key)) not in saved:
        choices = ", ".join(str(path / name) for name in saved)
        raise UserError(f"{key}: {path} has no split {split}. Name the folder of one: {choices}.")
    others = [f"{path / name} (another split)" for name in saved if name != split]
    return replace(read_dataset(f"{path / split}, row", saved[split]), skipped=others)


def read_from_hub(name: str, key: str) -> RawRows:
    import datasets

    from rlx.data.arrow import read_dataset

    match = _HUB.fullmatch(name)
    assert match is not None
    try:
        splits = datasets.load_dataset(match["name"], match["config"])
    except Exception as error:  # the hub's client raises many kinds
        raise UserError(
            f"{key}: {name} is not a file, and the Hugging Face hub did not supply it: {first_line(error)}\n"
            "Check the name and the connection, or download the data and name its file."
        ) from None
    split = match["split"] or _usual_split(splits, key)
    if split not in splits:
        raise UserError(f"{key}: {match['name']} has no split {split}. Name one after an @. {suggest(split, splits)}")
    return read_dataset(f"{match['name']}@{split}, row", splits[split])


def read_given(rows: Any, key: str) -> RawRows:
    """Return the rows that `rlx.train` was given: a list, a DataFrame, a `Dataset`, or the splits of one."""
    label = f"{key}, row"
    if isinstance(rows, Sequence):
        return RawRows(label, enumerate(rows, 1), as_json)
    import datasets
    import pandas  # which datasets requires

    from rlx.data.arrow import read_dataset

    if isinstance(rows, datasets.DatasetDict):
        if (split := _usual_split(rows, key)) not in rows:
            raise UserError(f"{key}: the data set has no split {split}. Pass one of {', '.join(map(str, rows))}.")
        others = [f"{name} (another split)" for name in rows if name != split]
        return replace(read_dataset(label, rows[split]), skipped=others)
    if isinstance(rows, datasets.Dataset):
        return read_dataset(label, rows)
    if isinstance(rows, pandas.DataFrame):
        return read_dataset(label, datasets.Dataset.from_pandas(rows, preserve_index=False))
    raise UserError(
        f"{key} must be a list of rows, a Dataset or a path, and is a {type(rows).__name__}. "
        "Make a list of its rows, with a dict for each."
    )


def _usual_split(splits: dict[str, Any], key: str) -> str:
    usual = ["train"] if key.endswith(".train") else ["validation", "test"]
    return next((split for split in usual if split in splits), usual[0])
