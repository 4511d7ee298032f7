"""What `rlx.train` and `rlx.evaluate` return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from rlx.artifacts import notebook
from rlx.artifacts.run_folder import RunFolder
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
        model = folder.model if config.algorithm.trains else Path(config.model.name)
        is_finished = folder.is_finished(config.run.steps)
        return cls(folder.path, model, list(folder.metrics), is_finished)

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
