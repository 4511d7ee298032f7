"""Which files of a folder or a glob hold the rows of a split."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

SUFFIXES = {
    *(".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip"),
}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_SPLITS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "valset", "devset"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "eval", "evaluation"], "test"),
}
_SHARD = re.compile(r"[-_.]?(\d+-of-\d+.*|(part|shard|chunk)[-_]?\d+.*|(?<!\d)0\d+)$|^\d{1,3}$")
_MAX_DEPTH = 8  # links may form a circle


def files_in(folder: Path, depth: int = 0) -> tuple[list[Path], list[Path]]:
    """Return a folder's data files, and all else in it. Its subfolders are read only if it has no data file itself."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    files = [entry for entry in entries if is_data_file(entry)]
    others = sorted(set(entries) - set(files))
    if files or depth == _MAX_DEPTH:
        return files, others
    skipped = []
    for entry in others:
        inner_files, inner_others = files_in(entry, depth + 1) if entry.is_dir() else ([], [entry])
        files += inner_files
        skipped += inner_others
    return files, skipped


def is_data_file(path: Path) -> bool:
    is_state = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    return path.suffix.lower() in SUFFIXES and path.name not in _METADATA and not is_state and not path.is_dir()


def of_split(files: Sequence[Path], split: str) -> list[Path]:
    """Return the files for "train" or "validation". All of them, unless their names set training data apart from the
    rest.
    """
    splits = dict(zip(files, map(_split_in, _relative_names(files)), strict=True))

    def named(*wanted: str | None) -> list[Path]:
        return [file for file in files if splits[file] in wanted]

    if split == "train":
        return named("train", None) or list(files)
    if not named("train"):
        return list(files)
    return named("validation") or named("test") or named(None) or list(files)


def names_of(files: Sequence[Path]) -> list[str]:
    """Return what tells each file from the others, without suffixes and the numbers of shards."""
    names = []
    for name in _relative_names(files):
        while name.suffix.lower() in SUFFIXES:
            name = name.with_suffix("")
        parts = [*name.parts[:-1], _SHARD.sub("", name.name)]
        names.append("_".join(part for part in parts if part))
    return names


def _relative_names(files: Sequence[Path]) -> list[Path]:
    common = os.path.commonpath([file.absolute().parent for file in files])
    return [file.absolute().relative_to(common) for file in files]


def _split_in(name: Path) -> str | None:
    """Return the split in a file's name. The last word decides, so that unit_test_train.jsonl is for training."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(name))]
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)
