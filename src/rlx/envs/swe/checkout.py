"""Opens a sandbox with a task's repository in it: complete for the tests, and without the fix for the model."""

import asyncio
import shlex
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import PurePosixPath

from rlx.envs.swe.instance import Instance, files_of
from rlx.envs.swe.patches import SETUP_SECONDS, apply_patch, touched_files
from rlx.sandbox.pool import Sandboxes
from rlx.sandbox.workspace import Changes, File, Workspace

DISK_REMEDY = "Raise env.sandbox.disk_mb, and for an image set env.sandbox.overlay=true."

# Docker gives a container both of these, and tests rely on them. Apptainer runs it as the user, without a hosts file.
_AS_UNDER_DOCKER = """
git config --global --add safe.directory '*'
[ -s /etc/hosts ] || printf '127.0.0.1 localhost %s\\n::1 localhost\\n' "$HOSTNAME" > /etc/hosts || true
"""
# Deleting refs would leave the objects, so each .git folder goes, those of submodules too.
_REMOVE_HISTORY = """
tracked=/tmp/.rlx.tracked
: > "$tracked"
if [ -e .git ]; then
    git ls-files -z > "$tracked"
    rm -rf "$(git rev-parse --git-common-dir)"
fi
shopt -s globstar dotglob nullglob
rm -rf .git ./**/.git
"""
# The low threshold makes git write one pack, which is a fraction of the size of loose objects.
_INIT = """
git init -q --template= .
git config user.name rlx
git config user.email rlx@localhost
git config gc.auto 0
git -c core.bigFileThreshold=1 add -A
"""
# Files that were tracked although .gitignore matches them stay tracked, or changes to them would not be graded.
_ADD_TRACKED = """
while IFS= read -r -d '' path; do
    if [ -f "$path" ]; then printf '%s\\0' "$path"; fi
done < "$tracked" | git update-index --add -z --stdin
rm "$tracked"
"""
_ADD_ALL = "git add -A --force\n"  # without an image, there are no products of a build yet
_COMMIT = "git commit -q --allow-empty -m 'Initial commit'"


@asynccontextmanager
async def open_for_tests(sandboxes: Sandboxes, instance: Instance) -> AsyncIterator[Workspace]:
    """The sandbox holds the code with its bug, and an image's history, from which eval scripts restore the tests."""
    async with sandboxes.open(image=instance.image) as sandbox:
        assert isinstance(sandbox, Workspace)
        if instance.image:
            await _set_up(sandbox, _AS_UNDER_DOCKER)
        elif instance.checkout:
            await sandbox.unpack(await _archive(str(instance.checkout[0]), instance.checkout[1]))
        elif instance.files:
            await sandbox.write({path: _as_file(text) for path, text in instance.files.items()})
        if instance.patch_is_bug:
            await apply_patch(sandbox, instance.patch, "patch")
            # Compiled copies of the correct code would give the fix away.
            caches = {str(PurePosixPath(path).with_name("__pycache__")) for path in touched_files(instance.patch)}
            await _set_up(sandbox, shlex.join(["rm", "-rf", "--", *caches]))
        yield sandbox


@asynccontextmanager
async def open_for_model(sandboxes: Sandboxes, instance: Instance) -> AsyncIterator[Workspace]:
    """The sandbox holds a new repository with one commit, so that git works and knows nothing of the fix."""
    async with open_for_tests(sandboxes, instance) as sandbox:
        if instance.patch_is_bug:  # SWE-smith hides the files of the failing tests
            await sandbox.write(dict.fromkeys(filter(_is_inside, files_of(instance.fail_to_pass))))
        add_files = _REMOVE_HISTORY + _INIT + _ADD_TRACKED if instance.image else _INIT + _ADD_ALL
        await _set_up(sandbox, add_files + _COMMIT)
        await sandbox.mark()
        yield sandbox


async def collect_changes(sandbox: Workspace, instance: Instance) -> Changes:
    """Return what was changed in a sandbox from `open_for_model`."""
    if not instance.eval_script:
        return await sandbox.changes()
    # SWE-bench grades a diff, which lacks what git ignores. Those are the products of a build, and can be huge.
    listing = "git ls-files -z --others --ignored --exclude-standard --directory 2>/dev/null"
    ignored = await sandbox.shell(listing, SETUP_SECONDS, max_output=2**22)
    return await sandbox.changes([path for path in ignored.text.split("\0") if path])


def _as_file(text: str) -> File:
    """A row cannot give a file's mode, and eval scripts start their runners as programs."""
    return File(text.encode(), "executable" if text.startswith("#!") else "file")


def _is_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in PurePosixPath(path).parts


async def _set_up(sandbox: Workspace, commands: str) -> None:
    output = await sandbox.shell(f"set -e\n{commands}", SETUP_SECONDS)
    if output.status != 0:
        remedy = DISK_REMEDY if "No space left" in output.text else "It needs bash and git, and must be writable."
        raise RuntimeError(f"the repository could not be prepared: {output}\n{remedy}")


async def _archive(clone: str, commit: str) -> bytes:
    command = ["git", "-C", clone, "archive", "--format=tar", commit]
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, check=False, timeout=SETUP_SECONDS)
    if result.returncode:
        raise RuntimeError(f"`{' '.join(command)}` failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout
