"""Builds the command line that starts the sandbox's server under each backend."""

import json
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rlx.config.envs import SandboxConfig
from rlx.errors import UserError
from rlx.sandbox.mounts import mount_options

IMAGE_FOLDER = "/testbed"  # where SWE-bench's images keep the repository
_SMALLEST_OVERLAY_MB = 64  # Apptainer refuses less
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_VARIABLES = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "PAGER": "cat",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "2",  # threads count as processes
}
NO_SANDBOX = "To run the model's code with your own rights and files instead, set env.sandbox.backend=none."


def server_command(
    config: SandboxConfig, image: str | None, overlay: Path | None = None, private: Sequence[Path] = ()
) -> list[str]:
    """Return the command line. `private` are the paths that it must not see."""
    python = str(Path(config.python or sys.executable).absolute())
    path = f"{Path(python).parent}:{_SYSTEM_PATH}"
    folder = "/tmp/work"
    uid = 0
    if image:
        path = f"/opt/miniconda3/envs/testbed/bin:{_SYSTEM_PATH}"
        folder = IMAGE_FOLDER
        # The server prefers conda's own Python, since a task's may be as old as 3.5.
        launcher = [*_apptainer(image, overlay), "/usr/bin/env", f"PATH=/opt/miniconda3/bin:{path}", "python3"]
    elif config.backend == "none":
        folder = str(Path(tempfile.gettempdir(), f"rlx-{secrets.token_hex(8)}"))
        launcher = [python]
    else:
        # No limit on processes binds root, even in a user namespace, so root's sandboxes become a user of their own.
        uid = 2**30 + secrets.randbelow(2**29) if _is_root() else 0
        launcher = [*_bubblewrap(config, python, private, as_root=bool(uid)), python]
    isolated = bool(image) or config.backend != "none"
    settings = {
        "uid": uid,
        "folder": folder,
        "image": bool(image),
        "isolated": isolated,
        "dedicated_user": isolated and not image,
        "variables": _VARIABLES | {"PATH": path},
        "memory": config.memory_mb * 2**20,
        "disk": config.disk_mb * 2**20,
        "max_processes": config.max_processes,
    }
    return [*launcher, "-I", "-c", Path(__file__).with_name("server.py").read_text(), json.dumps(settings)]


def _is_root() -> bool:
    """Tell whether this is the machine's real root, and not one that a user namespace pretends."""
    return os.geteuid() == 0 and int(Path("/proc/self/uid_map").read_text().split()[2]) > 2**31


def _bubblewrap(config: SandboxConfig, python: str, private: Sequence[Path], *, as_root: bool) -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise UserError(f"The sandbox needs bubblewrap, on Linux: `apt install bubblewrap`. {NO_SANDBOX}")
    rights = ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if as_root else ["--unshare-user"]
    command = [bwrap, "--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    command += ["--die-with-parent", "--new-session", "--clearenv", "--cap-drop", "ALL", *rights]
    command += ["--proc", "/proc", "--dev", "/dev"]
    for folder, size in (("/tmp", config.disk_mb * 2**20), ("/dev/shm", 2**24)):
        command += ["--perms", "1777", "--size", str(size), "--tmpfs", folder]
    command += mount_options(Path(python), private)
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


def find_apptainer(image: str) -> str:
    if not (apptainer := shutil.which("apptainer")):
        raise UserError(f"A task runs in the image {image}, which needs Apptainer. Install it, and put it on the PATH.")
    return apptainer


def overlay_command(config: SandboxConfig, image: str, overlay: Path) -> list[str]:
    """Return the command that makes a sparse file of `disk_mb` for all that a sandbox writes into its image."""
    size = max(config.disk_mb, _SMALLEST_OVERLAY_MB)
    return [find_apptainer(image), "--silent", "overlay", "create", "--sparse", "--size", str(size), str(overlay)]


def _apptainer(image: str, overlay: Path | None) -> list[str]:
    isolation = ["--containall", "--no-privs", "--net", "--network", "none", "--no-mount", "home,cwd,hostfs,bind-paths"]
    writable = ["--overlay", str(overlay), "--no-mount", "tmp"] if overlay else ["--writable-tmpfs"]
    return [find_apptainer(image), "--silent", "exec", *isolation, *writable, "--pwd", "/", image]
