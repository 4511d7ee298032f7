"""A stand-in for a task's image, made of this machine's own programs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def build_image(image):
    """A folder that Apptainer runs as an image: this Python with pytest, a shell and git."""
    import iniconfig
    import packaging
    import pluggy
    import pygments

    python, library = Path(sys.executable).resolve(), Path(os.__file__).parent
    ignore = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc", "idlelib", "lib2to3")
    shutil.copytree(library, image / library.relative_to("/"), ignore=ignore)
    for package in (pytest, sys.modules["_pytest"], pluggy, iniconfig, packaging, pygments):
        source = Path(package.__file__).parent
        shutil.copytree(source, image / library.relative_to("/") / source.name, ignore=ignore)
    for metadata in Path(pluggy.__file__).parents[1].glob("pluggy-*.dist-info"):  # pytest's header shows its version
        shutil.copytree(metadata, image / library.relative_to("/") / metadata.name)
    shutil.copy(sys.modules["py"].__file__, image / library.relative_to("/"))
    programs = [python, *(Path(shutil.which(name)) for name in ("bash", "sh", "env", "git", "rm", "cat"))]
    linked = subprocess.run(["ldd", *programs, *library.glob("lib-dynload/*.so")], capture_output=True, text=True)
    for folder in ("usr/bin", "tmp", "var/tmp", "proc", "dev", "sys", "etc"):
        (image / folder).mkdir(parents=True, exist_ok=True)
    (image / "bin").symlink_to("usr/bin")
    for path in {python, *map(Path, re.findall(r"(/\S+) \(0x", linked.stdout))}:
        (image / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, image / path.relative_to("/"))
    for program in programs[1:]:
        shutil.copy(program, image / "usr/bin" / program.name)
    if not (image / "usr/bin/python3").exists():
        (image / "usr/bin/python3").symlink_to(python)
    (image / "marker").write_text("inside the image")
    (image / "usr/bin/pytest").write_text(f"#!{python}\nimport pytest\nraise SystemExit(pytest.console_main())\n")
    (image / "usr/bin/pytest").chmod(0o755)
