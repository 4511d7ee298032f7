"""Reads a row of SWE-bench, SWE-Gym, SWE-smith or the user's data as one kind of record."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlx.envs.swe.layouts import is_swe_smith, refuse_foreign_layout
from rlx.envs.swe.repositories import END_MARKER, START_MARKER, find_repository, published_image, write_eval_script
from rlx.records import Row


class MissingImageError(ValueError):
    """The file that env.image names does not exist, but the row's data set publishes the image."""

    def __init__(self, path: str, url: str) -> None:
        super().__init__(
            f"the image {path} does not exist. Get it with `apptainer pull {path} {url}`, get all with "
            "`python -m rlx.envs.swe.check --pull` and this run's arguments, or correct env.image."
        )
        self.path = Path(path)
        self.url = url


@dataclass(frozen=True)
class EvalScript:
    """This is a shell script that runs a task's tests, with the name of the parser for its log."""

    text: str  # it applies the test patch, and runs the tests between SWE-bench's two markers
    log_parser: str  # a name in swebench's PARSER_REGISTRY


@dataclass(frozen=True)
class Instance:
    """An instance is one repair task: where its code comes from, its tests, and its reference patch."""

    test_patch: str
    fail_to_pass: list[str]
    pass_to_pass: list[str]
    patch: str  # the reference patch, or empty
    patch_is_bug: bool  # as in SWE-smith, whose images hold the correct code and all the tests
    eval_script: EvalScript | None  # without one, rlx runs pytest itself
    # Where the code comes from: exactly one of these.
    image: str | None = None
    checkout: tuple[Path, str] | None = None
    files: dict[str, str] | None = None

    @classmethod
    def of(cls, row: Row, repos: str, image_template: str | None) -> Self:
        """Raises ValueError, with the remedy, if the row cannot be played."""
        row = {name: value for name, value in row.items() if not _is_null(value)}
        refuse_foreign_layout(row)
        is_smith = is_swe_smith(row)
        for name in ("problem_statement", "patch" if is_smith else "test_patch"):
            if not isinstance(row.get(name), str):
                raise ValueError(f"no '{name}', which env=swe needs. Use rows in SWE-bench's format.")
        fail_to_pass = _tests(row, "FAIL_TO_PASS")
        pass_to_pass = _tests(row, "PASS_TO_PASS")
        if not fail_to_pass:
            raise ValueError("FAIL_TO_PASS is empty, so doing nothing would be rewarded. Remove the row.")
        if is_smith:
            _check_swe_smith(row, fail_to_pass + pass_to_pass)
        source = _source(row, repos, image_template)
        script = None if is_smith else _eval_script(row, fail_to_pass + pass_to_pass, has_image="image" in source)
        test_patch = "" if is_smith else row["test_patch"]
        patch = row["patch"] if isinstance(row.get("patch"), str) and row["patch"].strip() else ""
        return cls(test_patch, fail_to_pass, pass_to_pass, patch, is_smith, script, **source)

    @property
    def tests(self) -> list[str]:
        return [*self.fail_to_pass, *self.pass_to_pass]


def files_of(tests: list[str]) -> set[str]:
    """Return the files that pytest's ids name."""
    return {test.partition("::")[0] for test in tests if "::" in test}


def _is_null(value: Any) -> bool:
    """pandas fills the gaps of a table with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _tests(row: Row, name: str) -> list[str]:
    problem = f"'{name}' must be a list of test ids, or such a list as JSON text."
    try:
        tests = json.loads(row[name] or "[]") if isinstance(row.get(name), str) else row.get(name, [])
    except ValueError:
        raise ValueError(problem) from None
    if not isinstance(tests, list) or not all(isinstance(test, str) for test in tests):
        raise ValueError(problem)
    return tests


def _check_swe_smith(row: Row, tests: list[str]) -> None:
    if not row["patch"].strip():
        raise ValueError("'patch' is empty, but in a row of SWE-smith it is what puts the bug in. Remove the row.")
    if not all("::" in test for test in tests) or not any(path.endswith(".py") for path in files_of(tests)):
        raise ValueError(
            f"this row of SWE-smith lists tests such as '{tests[0]}', and env=swe takes only those of its repositories "
            "that are tested with pytest. Remove the row."
        )


def _eval_script(row: Row, tests: list[str], *, has_image: bool) -> EvalScript | None:
    if text := row.get("eval_script"):
        if not isinstance(row.get("log_parser"), str) or not row["log_parser"]:
            raise ValueError("an 'eval_script' needs a 'log_parser', such as parse_log_pytest. Add that column.")
        if not isinstance(text, str) or START_MARKER not in text or END_MARKER not in text:
            raise ValueError(f"the 'eval_script' must print '{START_MARKER}' and '{END_MARKER}' around its tests.")
        return EvalScript(text, row["log_parser"])
    other = next((test for test in tests if "::" not in test and not test.isidentifier()), None)
    # The commands of a data set are made for its images. In a clone, rlx runs pytest itself wherever it can.
    repository = find_repository(row)
    if repository and (has_image or other):
        return EvalScript(write_eval_script(row, repository), repository.log_parser)
    if other:
        raise ValueError(
            f"'{other}' is not a pytest id. For another test runner, add 'eval_script' and 'log_parser', or keep the "
            "'repo', 'version' and 'base_commit' that the row has in SWE-bench."
        )
    return None


def _source(row: Row, repos: str, image_template: str | None) -> dict[str, Any]:
    image = row.get("image")
    published = published_image(row)
    if image and not isinstance(image, str):
        raise ValueError("'image' must be the path or URL of an image. Correct it, or remove the column.")
    if is_swe_smith(row):
        published = row.get("image_name")
    elif row.get("eval_script") and image and _is_registry_name(image):
        published = image.removesuffix(":latest")
        image = f"docker://{image}"
    if image_template:
        try:
            name = row.get("image_name") or published
            image = image_template.format_map(row | ({"image_name": name} if name else {}))
        except KeyError as error:
            raise ValueError(f"no {error}, which env.image names.") from None
    if image:
        if "://" in image:
            return {"image": image}
        if Path(image).exists():
            return {"image": str(Path(image).absolute())}
        if published:
            raise MissingImageError(image, f"docker://{published}")
        raise ValueError(f"the image {image} does not exist. Build it, or correct env.image.")
    files = _files(row)
    if files is not None:
        return {"files": files}
    repo = row.get("repo")
    commit = row.get("base_commit")
    if published and (is_swe_smith(row) or (repos == "." and not Path(str(repo)).is_dir())):
        return {"image": f"docker://{published}"}
    if not isinstance(repo, str) or not isinstance(commit, str) or commit.startswith("-"):
        raise ValueError("no 'repo' and 'base_commit', and no 'image' or 'files' either. Use SWE-bench's format.")
    clone = Path(repos, repo)
    if not clone.is_dir():
        raise ValueError(
            f"there is no clone of the repository at {clone}. Clone it there, or set env.repos or env.image."
        )
    return {"checkout": (clone, commit)}


def _files(row: Row) -> dict[str, str] | None:
    """CSV has them as JSON text. Parquet has pairs, or gives each row the paths of all rows, with nulls."""
    files = row.get("files")
    if isinstance(files, str):
        with contextlib.suppress(ValueError):
            files = json.loads(files)
    if files and isinstance(files, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in files):
        files = dict(files)
    if not isinstance(files, dict):  # the column may have another meaning, such as a list of the changed files
        return None
    if not all(isinstance(text, str | None) for text in files.values()):
        raise ValueError("'files' must give the text of each file, by its whole path.")
    return {path: text for path, text in files.items() if text is not None}


def _is_registry_name(image: str) -> bool:
    """SWE-bench 5 writes Docker's names in `image`, where other rows have a path."""
    is_path = image.startswith(("/", ".")) or image.endswith(".sif") or Path(image).exists()
    return "://" not in image and not is_path
