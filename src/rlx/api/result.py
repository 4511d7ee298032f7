"""What `rlx.train` and `rlx.evaluate` return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from rlx.artifacts import notebook
from rlx.artifacts.checkpoints import read_versioned
from rlx.artifacts.run_folder import RunFolder
from rlx.config.checkpoint_patterns import is_pattern, matching_checkpoints, step_folders
from rlx.config.schema import Config
from rlx.records import Metrics


@dataclass
class Result:
    """A result says where a run is, and what it has measured."""

    dir: Path  # the run folder
    model: Path  # the trained model, or the one that was evaluated
    metrics: list[Metrics] = field(repr=False)  # the rows of metrics.jsonl, with those from before a resume
    finished: bool  # false after a dry run, a submission to Slurm, or a stop ahead of cluster.time

    def __post_init__(self) -> None:
        self._shown_in_cell: int | None = None

    @classmethod
    def of(cls, config: Config) -> Self:
        folder = RunFolder(Path(str(config.run.dir)).expanduser().absolute())
        if is_pattern(config.model.name):
            return cls._of_each_checkpoint(folder.path, config.model.name)
        model = folder.model if config.algorithm.trains else Path(config.model.name)
        is_finished = folder.is_finished(config.run.steps)
        return cls(folder.path, model, list(folder.metrics), is_finished)

    @classmethod
    def _of_each_checkpoint(cls, root: Path, pattern: str) -> Self:
        """Each row has the results of one checkpoint, and that checkpoint's step."""
        evaluations = {step: RunFolder(path) for step, path in step_folders(root).items()}
        metrics = [
            read_versioned(folder.results)["metrics"] | {"step": step}
            for step, folder in evaluations.items()
            if folder.results.exists()
        ]
        return cls(
            root, Path(pattern), metrics, matching_checkpoints(pattern).keys() <= {row["step"] for row in metrics}
        )

    def show(self) -> None:
        """In a notebook, show the report below the cell."""
        if notebook.is_active() and (html := self._repr_html_()):
            notebook.display_html(html)
            self._shown_in_cell = notebook.cell_number()

    def _repr_html_(self) -> str | None:
        """A notebook calls this for the value of a cell. The cell that made the run has shown its report already."""
        report = RunFolder(self.dir).report
        if not report.exists() or (self._shown_in_cell and self._shown_in_cell == notebook.cell_number()):
            return None
        return notebook.framed(report.read_text(encoding="utf-8"))
