"""Reads the file names of a diff, and applies one in a sandbox."""

import re

from rlx.sandbox.workspace import File, Workspace

SETUP_SECONDS = 300.0  # for rlx's own commands, which env.sandbox.timeout is not meant for


class PatchError(RuntimeError):
    """A patch of the row's does not apply. That is the task's fault, so it is not a wrong answer."""


def files_before(patch: str) -> list[str]:
    """Return the files that the patch changes or removes."""
    return list(dict.fromkeys(re.findall(r"^(?:--- a/|rename from )([^\t\r\n]+)", patch, re.MULTILINE)))


def files_after(patch: str) -> list[str]:
    """Return the files that the patch names on its new side. In git's format, that includes those that it removes."""
    pattern = r"^(?:diff --git a/.* b/|\+\+\+ b/)([^\t\r\n]+)"
    return list(dict.fromkeys(re.findall(pattern, patch, re.MULTILINE)))


def touched_files(patch: str) -> set[str]:
    return {*files_before(patch), *files_after(patch)}


async def apply_patch(sandbox: Workspace, patch: str, column: str, *, reverse: bool = False) -> None:
    """A row's `patch` may be inexact, and the harnesses then fall back on patch(1). A test patch may not."""
    flag = " --reverse" if reverse else ""
    command = f"git -c safe.directory='*' apply{flag} .rlx.patch"
    if column == "patch":
        command += f" || patch --force --fuzz=5 --no-backup-if-mismatch -p1{flag} -i .rlx.patch"
    await sandbox.write({".rlx.patch": File(patch.rstrip("\n").encode() + b"\n")})
    output = await sandbox.shell(f"{{ {command}; }} && rm .rlx.patch", SETUP_SECONDS)
    if output.status != 0:
        raise PatchError(f"the row's {column} does not apply: {output}")
