"""A row in SWE-bench's format, and the sandbox that holds its repository."""

import asyncio
import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlx.records import Row
from rlx.sandbox.workspace import Workspace


@dataclass(frozen=True)
class Instance:
    test_patch: str
    fail_to_pass: list[str]
    pass_to_pass: list[str]
    # Where the code comes from: exactly one of these.
    image: str | None = None
    checkout: tuple[Path, str] | None = None
    files: dict[str, str] | None = None

    @classmethod
    def of(cls, row: Row, repos: str, image_template: str | None) -> Self:
        """Raises ValueError, with the remedy, if the row cannot be played."""
        for name in ("problem_statement", "test_patch"):
            if not isinstance(row.get(name), str):
                raise ValueError(f"no '{name}', which env=swe needs. Use rows in SWE-bench's format.")
        tests = _tests(row, "FAIL_TO_PASS"), _tests(row, "PASS_TO_PASS")
        if not tests[0]:
            raise ValueError("FAIL_TO_PASS is empty, so doing nothing would be rewarded. Remove the row.")
        return cls(row["test_patch"], *tests, **_source(row, repos, image_template))

    @property
    def patched_files(self) -> set[str]:
        return set(re.findall(r"^(?:--- a|\+\+\+ b)/([^\t\n]+)", self.test_patch, re.MULTILINE))

    async def lay_out(self, sandbox: Workspace) -> None:
        """Put the code at its base commit into the working folder. An image has it there already."""
        if self.checkout:  # an archive has no history, in which the model would find the fix
            command = ["git", "-C", str(self.checkout[0]), "archive", "--format=tar", self.checkout[1]]
            result = await asyncio.to_thread(subprocess.run, command, capture_output=True, check=False, timeout=300)
            if result.returncode:
                raise RuntimeError(f"`{' '.join(command)}` failed: {result.stderr.decode(errors='replace').strip()}")
            await sandbox.unpack(result.stdout)
        elif self.files:
            await sandbox.write({path: text.encode() for path, text in self.files.items()})


def _tests(row: Row, name: str) -> list[str]:
    tests = json.loads(row[name]) if isinstance(row.get(name), str) else row.get(name, [])
    if not isinstance(tests, list) or not all(isinstance(test, str) for test in tests):
        raise ValueError(f"'{name}' must be a list of test ids, or such a list as JSON text.")
    if other := next((test for test in tests if "::" not in test and not test.isidentifier()), None):
        raise ValueError(f"'{other}' is not a pytest id, and env=swe runs pytest alone. Remove the row.")
    return tests


def _source(row: Row, repos: str, image_template: str | None) -> dict[str, Any]:
    try:
        image = image_template.format_map(row) if image_template else row.get("image")
    except KeyError as error:
        raise ValueError(f"no {error}, which env.image names.") from None
    if image:
        if "://" not in image and not Path(image).exists():
            raise ValueError(f"the image {image} does not exist. Build it, or correct env.image.")
        return {"image": image if "://" in image else str(Path(image).absolute())}
    if isinstance(row.get("files"), dict):
        return {"files": row["files"]}
    repo, commit = row.get("repo"), row.get("base_commit")
    if not isinstance(repo, str) or not isinstance(commit, str) or commit.startswith("-"):
        raise ValueError("no 'repo' and 'base_commit', and no 'image' or 'files' either. Use SWE-bench's format.")
    if not (clone := Path(repos, repo)).is_dir():
        raise ValueError(
            f"there is no clone of the repository at {clone}. Clone it there, or set env.repos or env.image."
        )
    return {"checkout": (clone, commit)}
