"""Reads what a search has left, through Optuna's own interface."""

from pathlib import Path

import yaml

from tests.support.runs import metrics

RATES = "optim.lr=tag(log,interval(1e-4,1e-2))"


def searching(trials, *more):
    return ["-m", "hydra/sweeper=optuna", f"hydra.sweeper.n_trials={trials}", "data.validation=val.jsonl", *more]


def trials_in(folder="run", storage=None):
    import optuna
    from optuna.storages.journal import JournalFileBackend

    storage = storage or optuna.storages.JournalStorage(JournalFileBackend(f"{folder}/optuna.log"))
    return optuna.load_study(study_name=None, storage=storage).trials


def results(folder="run"):
    return yaml.safe_load(Path(folder, "optimization_results.yaml").read_text())


def assert_names_the_best(output, count, metric="val/reward", best=max):
    """The search has so many trials, each with a run of its own, and names the one whose metrics are the best."""
    trials = trials_in()
    folders = [Path(f"run/optim.lr={trial.params['optim.lr']}") for trial in trials]
    assert len(set(folders)) == len(trials) == count
    assert set(folders) == set(Path("run").glob("*/"))
    values = [best(row[metric] for row in metrics(folder) if row["step"] and metric in row) for folder in folders]
    assert [trial.value for trial in trials] == values
    number = values.index(best(values))
    expected = [number, values[number], trials[number].params, str(folders[number])]
    assert [results()[f"best_{name}"] for name in ("trial", "value", "params", "folder")] == expected
    assert f"Best trial: {number}, with {metric} {values[number]:.4g}" in output
    assert f"Folder:     {folders[number]}\n" in output
