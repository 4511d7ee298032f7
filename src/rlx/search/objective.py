"""The value that a member of a sweep hands back to Hydra's sweeper."""

import math
from pathlib import Path

from rlx.artifacts.diagnosis import collapse_of
from rlx.artifacts.ranking import rank_of
from rlx.artifacts.run_folder import RunFolder
from rlx.cluster.slurm.job import JobRecord
from rlx.config.sections import CheckpointConfig
from rlx.config.variables import with_plain_values


def has_finished(path: Path) -> bool:
    """Return whether a run has finished, by the length that it was last started or submitted with."""
    folder = RunFolder(path)
    if not folder.has_started:
        return False
    steps = folder.saved_config["run.steps"]
    if job := JobRecord(folder.path).read():  # which may have raised the length, and not have started yet
        steps = max(steps, with_plain_values(job["config"], job.get("from_variables", {}))["run"]["steps"])
    return folder.is_finished(steps)


def objective(path: Path, checkpoint: CheckpointConfig) -> float | None:
    """Return a run's best `checkpoint.metric`, or None if the run has not finished or has no such value.

    Step 0 is left out, since no setting has had an effect by then. A run that collapsed gets the worst value, however
    high it had climbed, so that a search also learns to keep away from its settings.
    """
    folder, name, mode = RunFolder(path), str(checkpoint.metric), str(checkpoint.mode)
    rows, is_finished = list(folder.metrics), has_finished(path)
    if (is_finished or folder.manifest.get("error")) and collapse_of(folder, rows):
        return math.inf if mode == "min" else -math.inf
    if not is_finished:
        return None
    if folder.results.exists():  # each row of an evaluation covers the earlier ones
        rows = rows[-1:]
    scores = [rank_of(row, name, mode) for row in rows if row["step"] and math.isfinite(row.get(name, math.nan))]
    if not scores:
        return None
    return -max(scores).value if mode == "min" else max(scores).value
