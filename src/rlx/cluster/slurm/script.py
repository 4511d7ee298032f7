"""This module writes the text of a job script.

All that the user wrote is quoted, except for the lines of `cluster.setup`.

The script is saved in the run's folder, so what came from a variable or holds a secret goes to sbatch beside it.
"""

import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlx.cluster.slurm.commands import in_container
from rlx.cluster.slurm.job import CONTAINER, Frozen
from rlx.cluster.slurm.resources import NodeKind, resource_options
from rlx.config.clusters import ClusterConfig
from rlx.config.project import PROJECT
from rlx.config.schema import Config
from rlx.config.secrets import REFERENCE, Secrets, concealed
from rlx.errors import UserError


@dataclass(frozen=True)
class JobScript:
    """This is a batch script, with the options and variables that sbatch gets beside it."""

    text: str
    options: list[str]  # for the command line of sbatch
    variables: dict[str, str]  # for its environment, which Slurm hands to the job and to each requeue


def job_script(config: Config, frozen: Frozen, logs: Path, after: str | None, kinds: Sequence[NodeKind]) -> JobScript:
    """Write a run's batch script.

    `kinds` are the nodes that the job may get. There are none for a job without GPUs, or where there is no Slurm.
    """
    time = config.cluster.time or config.cluster.partitions.get(config.cluster.partition or "")
    config = replace(config, cluster=replace(config.cluster, time=time))
    cluster, safe = config.cluster, concealed(config)
    options = {
        "job-name": config.run.name,
        "nodes": cluster.nodes + sum(service.where == "own" for service in cluster.service_configs.values()),
        "ntasks-per-node": 1,
        **resource_options(cluster, kinds),
        "gpus-per-node": None if "gpu" in str(cluster.sbatch.get("gres")) else cluster.gpus_per_node or None,
        **_placement(cluster),
        "dependency": after and f"afterok:{after}",
        "kill-on-invalid-dep": after and "yes",
        "output": f"{str(logs).replace('%', '%%')}/%j.log",
        "open-mode": "append",
        "requeue": True,
    } | _further_options(cluster.sbatch)
    further = safe.cluster.sbatch  # a text if the whole mapping came from one variable
    further = further if isinstance(further, dict) else dict.fromkeys(cluster.sbatch, further)
    shown = options | {"job-name": safe.run.name} | _placement(safe.cluster) | _further_options(further)
    lines = ["#!/bin/bash"]
    arguments = []
    variables: dict[str, str] = {}
    for name, value in options.items():
        if value is None or value is False:
            continue
        if shown[name] == value:
            lines.append(f"#SBATCH {_option(name, value, quoted=True)}")
        else:
            lines.append(f"# On the command line of sbatch: {_option(name, shown[name], quoted=True)}")
            arguments.append(_option(name, value, quoted=False))

    def add(line: str, safe_line: str) -> None:
        if safe_line == line:
            lines.append(line)
        else:
            name = f"RLX_SCRIPT_LINE_{len(variables)}"
            variables[name] = line
            lines.append(f'eval "${name}"  # {safe_line!r}')

    lines += ["", "set -e"]
    for line, safe_line in zip(cluster.setup, _as_list(safe.cluster.setup, cluster.setup), strict=True):
        expanded = re.sub(REFERENCE, r"${\1}", line)  # a site profile leaves these to the job's shell
        add(expanded, expanded if safe_line == line else safe_line)
    lines += [
        f"export {PROJECT}={shlex.quote(str(Path.cwd()))}",
        f"cd {shlex.quote(str(frozen.work))}",
        f"export SUBMITIT_EXECUTOR=slurm PYTHONPATH={shlex.quote(str(frozen.source))}${{PYTHONPATH:+:$PYTHONPATH}}",
    ]
    # The script itself runs outside any container, and starts each step in one.
    if cluster.image:
        lines.append("# Each node's task starts with these options of srun, in a writable container.")
        run_dir = Path(str(config.run.dir))
        add(_container_line(cluster, run_dir), _container_line(safe.cluster, run_dir))
    for name, service in cluster.service_configs.items():
        key = f"cluster.services.{name}"
        keys: dict[str, Any] = {f"{key}.image": service.image, f"{key}.mounts": service.mounts}
        image, mounts = concealed(keys).values()
        if image and (enclosing_text := Secrets.active().written_above(f"{key}.image")):
            image, mounts = enclosing_text, []
        if container := in_container(image, _as_list(mounts, [""]), list(service.variables), writable=True):
            lines.append(f"# The service {name} starts with {shlex.join(container)!r}.")
    lines.append(f"exec {shlex.join([sys.executable, '-u', '-P', '-m', 'submitit.core._submit', str(frozen.folder)])}")
    return JobScript("\n".join([*lines, ""]), arguments, variables)


def _placement(cluster: ClusterConfig) -> dict[str, Any]:
    return {"account": cluster.account, "partition": cluster.partition, "qos": cluster.qos, "time": cluster.time}


def _further_options(sbatch: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("_", "-"): value for name, value in sbatch.items()}


def _as_list(safe: list[str] | str, real: list[str]) -> list[str]:
    """Return one concealed text for each item. A whole list may have come from one variable."""
    return safe if isinstance(safe, list) else [safe] * len(real)


def _container_line(cluster: ClusterConfig, run: Path) -> str:
    folders = sorted({_mountable(run), _mountable(Path.cwd())})
    mounts = [*(f"{folder}:{folder}" for folder in folders), *_as_list(cluster.mounts, [""])]
    return f"export {CONTAINER}={shlex.quote(shlex.join(in_container(cluster.image, mounts, ['PYTHONPATH'])))}"


def _mountable(folder: Path) -> Path:
    """Return the nearest folder that can be mounted.

    A list of mounts has no way to quote a comma, which the folder of a sweep's member may hold.
    """
    return next(path for path in (folder, *folder.parents) if not {",", ":"} & set(str(path)))


def _option(name: str, value: object, *, quoted: bool) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if not text.isprintable():
        raise UserError(
            f"The job's {name} is {text!r}, and sbatch takes no line break or control character. Remove it."
        )
    return f"--{name}" if value is True else f"--{name}={shlex.quote(text) if quoted else text}"
