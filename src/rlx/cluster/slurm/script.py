"""The text of a job script. All that the user wrote is quoted, except for the lines of `cluster.setup`."""

import re
import shlex
import sys
from pathlib import Path

from rlx.cluster.slurm.job import Frozen
from rlx.config.clusters import ClusterConfig
from rlx.config.schema import Config
from rlx.config.secrets import REFERENCE, concealed
from rlx.errors import UserError


def cpus_per_node(cluster: ClusterConfig) -> int:
    return cluster.cpus_per_node or max(2, 4 * (cluster.gpus_per_node or 0))


def job_script(config: Config, frozen: Frozen, logs: Path, after: str | None) -> str:
    cluster = concealed(config.cluster)
    time = cluster.time or cluster.partitions.get(cluster.partition or "")
    options = {
        "job-name": config.run.name,
        "nodes": cluster.nodes + sum(service.where == "own" for service in cluster.service_configs.values()),
        "ntasks-per-node": 1,
        "cpus-per-task": cpus_per_node(cluster),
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
            f"exec {shlex.join([sys.executable, '-u', '-P', '-m', 'submitit.core._submit', str(frozen.folder)])}",
            "",
        ]
    )


def _directive(name: str, value: object) -> str:
    value = ",".join(map(str, value)) if isinstance(value, list) else value
    if not str(value).isprintable():
        raise UserError(
            f"The job's {name} is {value!r}, and sbatch takes no line break or control character. Remove it."
        )
    return f"#SBATCH --{name}" if value is True else f"#SBATCH --{name}={shlex.quote(str(value))}"
