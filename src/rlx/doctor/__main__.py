"""Runs the checks, prints their table, and writes their JSON."""

import argparse
import importlib.metadata
import platform
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlx.artifacts import files
from rlx.config.engines import GenerationConfig
from rlx.config.schema import GROUPS
from rlx.doctor.child import in_child
from rlx.doctor.finding import Finding
from rlx.errors import UserError, exit_on_error
from rlx.generation.interpreter import engine_python

# The three stages follow each other, and their limits add up to less than five minutes.
_DRIVER_SECONDS, _CHECK_SECONDS, _TRAINING_SECONDS = 45, 130, 115
_COLOURS = {"ok": "green", "absent": "dim", "warning": "yellow", "failed": "bold red"}
_PACKAGES = ("rlx", "torch", "triton", "transformers", "peft", "ray", "megatron-core", "nemo-automodel")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m rlx.doctor", description="Checks that this machine can train, in under five minutes."
    )
    parser.add_argument("--json", type=Path, default=Path("rlx-doctor.json"), help="where the findings are written")
    path = parser.parse_args().json
    with exit_on_error():
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"--json {path} is a folder, or lies in one that does not exist. Name a file.")
        print("Checking this machine, which takes one to five minutes.", flush=True)
        start = time.monotonic()
        findings = examine()
        seconds = time.monotonic() - start
        _show(findings)
        _write(path, findings, seconds)
    failed = [name for name, finding in findings.items() if finding.status == "failed"]
    verdict = f"Failed: {', '.join(failed)}." if failed else "This machine can train."
    print(f"{verdict} The checks took {seconds:.0f} s, and {path} has them for a bug report.")
    raise SystemExit(1 if failed else 0)


def examine() -> dict[str, Finding]:
    driver = in_child(
        "rlx.doctor.gpu:driver", seconds=_DRIVER_SECONDS, remedy="Check that `import torch` and nvidia-smi work."
    )
    device = driver.details.get("device", "cpu")

    def check(function: str, *arguments: str) -> Callable[[], Finding]:
        return partial(in_child, f"rlx.doctor.{function}", *arguments, seconds=_CHECK_SECONDS)

    engines = [schema() for schema in GROUPS["generation"].values() if issubclass(schema, GenerationConfig)]
    collectives = driver.details.get("collectives", "no working torch")
    checks = {
        "compiler": check("gpu:compiler", device),
        "Triton": check("gpu:triton", device),
        **{engine.name: partial(_engine, engine, device, collectives) for engine in engines if engine.package},
        "sandbox": check("host:sandbox"),
        "open files": check("host:open_files"),
        "Slurm": check("host:scheduler"),
        "tree attention": check("numerics:tree_attention", device),
        "decoding": check("numerics:decoding", device),
    }
    with ThreadPoolExecutor(len(checks)) as pool:
        findings = dict(zip(checks, pool.map(lambda run: run(), checks.values()), strict=True))
    # Alone, since it is timed.
    training = in_child("rlx.doctor.training:training", device, seconds=_TRAINING_SECONDS)
    return {"driver": driver, **findings, "training": training}


def _engine(engine: GenerationConfig, device: str, collectives: str) -> Finding:
    try:
        python = engine_python(engine, device)
    except UserError as error:
        return Finding.of_error("absent", error)
    arguments = engine.name, str(engine.package), device, collectives
    remedy = f"Remove its folder under .venvs/, and build it again with `make {engine.name}`."
    return in_child("rlx.doctor.engines:describe", *arguments, seconds=_CHECK_SECONDS, python=python, remedy=remedy)


def _show(findings: dict[str, Finding]) -> None:
    table = Table("Check", "Result", "Finding", box=None)
    for name, finding in findings.items():
        text = Text("\n".join(line for line in (finding.summary, finding.remedy) if line))
        table.add_row(name, Text(finding.status, _COLOURS[finding.status]), text)
    Console(width=None if sys.stdout.isatty() else 120).print(table)


def _write(path: Path, findings: dict[str, Finding], seconds: float) -> None:
    installed = {package.name for package in importlib.metadata.distributions()}
    report = {
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: importlib.metadata.version(name) for name in _PACKAGES if name in installed},
        "seconds": round(seconds, 1),
        "checks": {name: asdict(finding) for name, finding in findings.items()},
    }
    try:
        files.write_json(path, report)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Name another file with --json.") from None


if __name__ == "__main__":
    main()
