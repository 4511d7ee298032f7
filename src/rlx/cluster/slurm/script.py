"""The text of a job script. All that the user wrote is quoted, except for the lines of `cluster.setup`."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlx.cluster.slurm.commands import in_container
from rlx.cluster.slurm.job import CONTAINER, Frozen
from rlx.cluster.slurm.resources import NodeKind, resource_options
from rlx.config.clusters import ClusterConfig
from rlx.config.schema import Config
from rlx.config.secrets import REFERENCE, concealed
from rlx.errors import UserError


def job_script(config: Config, frozen: Frozen, logs: Path, after: str | None, kinds: Sequence[NodeKind]) -> str:
    """`kinds` are the nodes that the job may get. There are none for a job without GPUs, or where there is no Slurm."""
    cluster = concealed(config.cluster)
    time = cluster.time or cluster.partitions.get(cluster.partition or "")
    options = {
        "job-name": config.run.name,
        "nodes": cluster.nodes + sum(service.where == "own" for service in cluster.service_configs.values()),
        "ntasks-per-node": 1,
        **resource_options(cluster, kinds),
        "gpus-per-node": None if "gpu" in str(cluster.sbatch.get("gres")) else cluster.gpus_per_node or None,
        "time": time,
        "account": cluster.account,
        "partition": cluster.partition,
        "qos": cluster.qos,
        "dependency": after and f"afterok:{after}",
        "kill-on-invalid-dep": after and "yes",
        "output": f"{str(logs).replace('%', '%%')}/%j.log",
        "open-mode": "append",
        "requeue": True,
    } | {name.replace("_", "-"): value for name, value in cluster.sbatch.items()}
    lines = [_directive(name, value) for name, value in options.items() if value is not None and value is not False]
    return "\n".join(
        [
            "#!/bin/bash",
            *lines,
            "",
            "set -e",
            *(re.sub(REFERENCE, r"${\1}", line) for line in cluster.setup),
            f"cd {shlex.quote(str(frozen.work))}",
            f"export SUBMITIT_EXECUTOR=slurm PYTHONPATH={shlex.quote(str(frozen.source))}${{PYTHONPATH:+:$PYTHONPATH}}",
            *_container_lines(cluster, Path(str(config.run.dir))),
            f"exec {shlex.join([sys.executable, '-u', '-P', '-m', 'submitit.core._submit', str(frozen.folder)])}",
            "",
        ]
    )


def _container_lines(cluster: ClusterConfig, run: Path) -> Iterator[str]:
    """The script itself runs outside any container, and starts each step in one."""
    if cluster.image:
        folders = sorted({_mountable(run), _mountable(Path.cwd())})
        mounts = [*(f"{folder}:{folder}" for folder in folders), *cluster.mounts]
        yield "# Each node's task starts with these options of srun."
        yield f"export {CONTAINER}={shlex.quote(shlex.join(in_container(cluster.image, mounts, ['PYTHONPATH'])))}"
    for name, service in cluster.service_configs.items():
        if options := in_container(service.image, service.mounts, list(service.variables)):
            yield f"# The service {name} starts with {shlex.join(options)!r}."


def _mountable(folder: Path) -> Path:
    """A list of mounts has no way to quote a comma, which the folder of a sweep's member may hold."""
    return next(path for path in (folder, *folder.parents) if not {",", ":"} & set(str(path)))


def _directive(name: str, value: object) -> str:
    value = ",".join(map(str, value)) if isinstance(value, list) else value
    if not str(value).isprintable():
        raise UserError(
            f"The job's {name} is {value!r}, and sbatch takes no line break or control character. Remove it."
        )
    return f"#SBATCH --{name}" if value is True else f"#SBATCH --{name}={shlex.quote(str(value))}"
