"""Decides what bubblewrap shows of this machine: its programs and one Python, without the user's files among them."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from rlx.config.project import project_folder
from rlx.errors import UserError

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
# No program runs without these, so they cannot be hidden entirely.
_ESSENTIAL = ("/usr", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/bin", "/sbin", "/lib", "/lib64")
_PROJECT_MARKS = (".git", "pyproject.toml")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN_PATH", "XDG_CACHE_HOME", "NETRC")


def private_paths(run_paths: Iterable[Path]) -> list[Path]:
    """Return the paths that a sandbox must not see.

    They are the run's paths, the project, the home folder, and Hugging Face's caches, which hold data and a token.
    """
    needed = {path.resolve() for path in (Path.cwd(), project_folder(), *(path.expanduser() for path in run_paths))}
    # A run may start from a folder within its project, and the other members of a sweep hold the same answers.
    around = {
        parent
        for path in needed
        for parent in path.parents
        if any(os.path.lexists(parent / mark) for mark in (*_PROJECT_MARKS, "multirun.yaml"))
    }
    caches = [Path(os.environ[name]).expanduser() for name in _CACHE_VARIABLES if os.environ.get(name)]
    others = {path.resolve() for path in (*around, Path.home(), Path("/usr/src"), *caches)}
    return sorted(needed | {path for path in others if str(path) not in _ESSENTIAL})


def mount_options(python: Path, private: Sequence[Path]) -> list[str]:
    """Return the options of bwrap. An empty folder or /dev/null covers each private path that a mount would show."""
    if exposed := [path for path in private if str(path) in _ESSENTIAL]:
        raise UserError(
            f"The sandbox needs the programs in {exposed[0]}, and would see your files there. Move the project, the "
            "data and the run to folders of their own."
        )
    shown = [path for path in (*map(Path, _SYSTEM), *_installation(python, private)) if path.exists()]
    # A mount follows links, so /lib shows what /usr/lib does.
    covered = {
        mount / path.relative_to(real)
        for mount, real in ((mount, mount.resolve()) for mount in shown)
        for path in private
        if path.is_relative_to(real) and path.exists()
    }
    options = []
    covers = []
    is_visible: dict[Path, bool] = {}
    for path in sorted({*shown, *covered}):  # each folder before what is in it
        in_view = next((is_visible[parent] for parent in path.parents if parent in is_visible), False)
        is_visible[path] = path not in covered
        if is_visible[path] == in_view:
            continue
        if is_visible[path]:
            for parent in reversed(path.parents[:-1]):  # or they would be closed to all but root
                options += ["--dir", str(parent)]
            options += ["--ro-bind", str(path), str(path)]
        elif path.is_dir():
            options += ["--tmpfs", str(path)]
            covers += ["--remount-ro", str(path)]  # once the interpreter is mounted in it
        else:
            options += ["--ro-bind", os.devnull, str(path)]
    return [*options, *covers]


def _installation(python: Path, private: Sequence[Path]) -> list[Path]:
    """Return the programs and libraries of an interpreter, and of those it links to. Nothing that lies beside them."""
    interpreters = [python]
    while interpreters[-1].is_symlink():
        interpreters.append(Path(os.path.normpath(interpreters[-1].parent / interpreters[-1].readlink())))
    paths = []
    for prefix in sorted({interpreter.parents[1] for interpreter in interpreters} - {Path("/"), Path("/usr")}):
        if prefix.resolve() in private:  # the project may have a bin and a lib of its own
            patterns = ("bin/python*", "lib*/python*", "lib*/*.so*", "pyvenv.cfg")
            paths += [path for pattern in patterns for path in prefix.glob(pattern)]
        else:
            paths += [prefix / name for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
    return paths
