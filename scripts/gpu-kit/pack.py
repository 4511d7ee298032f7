"""Packs a folder that proves rlx on a GPU node with no network: this checkout, and the wheels that the node lacks."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
LIMIT_MB = 48
# What the node must have: the packages that `run` looks for, and those that come with torch and transformers 5.
ON_THE_NODE = {
    *("torch", "peft", "pyarrow", "aiohttp", "rich", "psutil", "pytest", "accelerate", "fsspec", "jinja2"),
    *("huggingface-hub", "numpy", "packaging", "pyyaml", "regex", "safetensors", "sympy", "tokenizers"),
    *("tqdm", "typer"),
}
NEEDED = ("rlx", "trl", "pytest-timeout", "pytest-xdist")
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def missing_packages(python: str) -> list[str]:
    """All that the kit needs under that Python, and that the node may lack or have in another version."""
    markers = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    found, waiting = set(), list(NEEDED)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found | ON_THE_NODE:
            found.add(name)
            # The report copies Bokeh's scripts, and never imports it.
            needs = map(Requirement, [] if name == "bokeh" else distribution(name).requires or [])
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate(markers)]
    return sorted(found - {"rlx"})


def fetch_wheels(folder: Path, python: str) -> None:
    """Fetches the wheels in the versions of this virtualenv, which are those that the tests ran with."""
    pure, compiled = [], []
    for package in map(distribution, missing_packages(python)):
        is_pure = "py3-none-any" in (package.read_text("WHEEL") or "")
        (pure if is_pure else compiled).append(f"{package.name}=={package.version}")
    pip, target = [sys.executable, "-m", "pip", "--quiet"], [f"--platform={platform}" for platform in PLATFORMS]
    # `wheel` also builds those that are published as source only.
    subprocess.run([*pip, "wheel", "--no-deps", f"--wheel-dir={folder}", *pure], check=True)
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python}", *target, f"--dest={folder}"]
    subprocess.run([*pip, "download", *options, *compiled], check=True)


def trim_bokeh(wheel: Path) -> None:
    """The report needs only two of Bokeh's scripts, which are a tenth of its wheel."""
    needed = ("bokeh/__init__.py", "/js/bokeh.min.js", "/js/bokeh-api.min.js")
    with zipfile.ZipFile(wheel) as whole:
        kept = {name: whole.read(name) for name in whole.namelist() if name.endswith(needed) or ".dist-info/" in name}
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as trimmed:
        for name, content in kept.items():
            trimmed.writestr(name, content)


def copy_checkout(folder: Path) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.run(listing, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def list_gpu_tests(path: Path) -> None:
    """Lists the files that have tests for a GPU. Others may import what the kit lacks."""
    collect = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "--quiet"]
    lines = subprocess.run(collect, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    files = {line.partition("::")[0] for line in lines if line.startswith("tests/") and "::" in line}
    # In reverse order the long tests of whole runs start first.
    path.write_text("".join(f"{name}\n" for name in sorted(files, reverse=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, or an earlier kit, which is replaced")
    parser.add_argument("--python", default="3.12", help="the node's version of Python")
    options = parser.parse_args()
    if options.folder.exists() and not all((options.folder / name).exists() for name in ("wheels", "rlx", "run")):
        parser.error(f"{options.folder} exists and is no kit. Name a new folder.")
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch, "kit")
        fetch_wheels(kit / "wheels", options.python)
        trim_bokeh(next((kit / "wheels").glob("bokeh-*.whl")))
        copy_checkout(kit / "rlx")
        list_gpu_tests(kit / "gpu-tests.txt")
        shutil.copy(Path(__file__).with_name("run"), kit / "run")
        megabytes = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file()) / 1e6
        if megabytes >= LIMIT_MB:
            sys.exit(f"error: the kit has {megabytes:.1f} MB, and must stay under {LIMIT_MB}. Look for large files.")
        if options.folder.exists():
            shutil.rmtree(options.folder)
        shutil.copytree(kit, options.folder)
    print(f"{options.folder} has {megabytes:.1f} MB. On the node: ./run doctor, ./run test and ./run bench.")


if __name__ == "__main__":
    main()
