"""`python -m rlx.report DIR...`: one page for any runs, or for the members of a sweep."""

import argparse
from pathlib import Path

from rlx.artifacts.comparison.runs import in_default_order, run_names
from rlx.artifacts.report.page import write_report
from rlx.artifacts.run_folder import RunFolder, find_runs
from rlx.errors import UserError, exit_on_error
from rlx.terminal import say


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rlx.report", description="Writes one HTML page about runs.")
    parser.add_argument("folders", nargs="+", type=Path, help="each a run's folder, or one that holds several")
    parser.add_argument("--to", type=Path, help="by default report.html, in the folder if there is only one")
    options = parser.parse_args()
    roots: list[Path] = options.folders
    path = options.to or (roots[0] if len(roots) == 1 else Path()) / "report.html"
    with exit_on_error():
        runs = list({run.resolve(): run for root in roots for run in _runs(root)}.values())
        title = ", ".join(root.resolve().name for root in roots)
        try:
            write_report(path, title, dict(zip(run_names(runs), map(RunFolder, runs), strict=True)))
        except OSError as error:
            raise UserError(
                f"{error.filename or path}: {error.strerror}. Check that, or write elsewhere with --to."
            ) from None
    say(f"Wrote {path}.")


def _runs(root: Path) -> list[Path]:
    if runs := find_runs(root, lambda path: RunFolder(path).has_started):
        return in_default_order(runs)
    raise UserError(f"{root} is no run, and holds none that has started. Name a run.dir, such as a folder in runs/.")


if __name__ == "__main__":
    main()
