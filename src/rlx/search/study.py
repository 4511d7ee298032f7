"""Hands a checked search to Hydra's Optuna sweeper, with a study that outlasts the process."""

import logging
import math
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import optuna
import yaml
from hydra.types import HydraContext, TaskFunction
from hydra.utils import instantiate
from hydra_plugins.hydra_optuna_sweeper.optuna_sweeper import OptunaSweeper
from omegaconf import DictConfig
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from rlx import runner
from rlx.artifacts import files
from rlx.artifacts.checkpoints import read_versioned, write_versioned
from rlx.artifacts.folder_lock import lock_file
from rlx.config import overrides
from rlx.config.secrets import concealed
from rlx.errors import Interrupted, RunError, UserError, first_line
from rlx.process import forks
from rlx.search.plan import SearchPlan
from rlx.search.trials import TrialFailed, TrialLauncher, shown
from rlx.terminal import say

log = logging.getLogger(__name__)

_RESULTS = "optimization_results.yaml"  # the sweeper's own file, to which rlx adds


def search(config: DictConfig, hydra_context: HydraContext, task_function: TaskFunction) -> None:
    """Check the search, run the trials that it lacks, and name the best."""
    plan = SearchPlan.of(config)
    say(concealed(plan.text(config.hydra.sweeper)))
    if plan.example.dry_run:
        say("\nThe ends of each interval and each choice pass the checks. This is the plan of the first:\n")
        runner.launch(plan.example, "")
        return
    config.hydra.sweep.dir = str(plan.root.expanduser())
    config.hydra.overrides.hydra.append(overrides.write("hydra.sweep.dir", plan.root.expanduser()))
    config.hydra.overrides.hydra.append("+hydra.callbacks.check_sweep.renamed=[]")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.CRITICAL)  # it would log the storage's URL
    with _locked(plan):
        storage, study = _open_study(config.hydra.sweeper, plan)
        _enqueue_unfinished(storage, study)
        sweeper = _sweeper(config.hydra.sweeper, plan, storage, study)
        sweeper.setup(hydra_context=hydra_context, task_function=task_function, config=config)
        sweeper.sweeper.launcher = TrialLauncher(sweeper.sweeper.launcher, study, plan)
        try:
            sweeper.sweep(plan.space.for_optuna())
        except TrialFailed as error:
            raise RunError(f"{error} That exceeds hydra.sweeper.max_failure_rate. {_how_to_go_on(plan)}") from None
        except (Interrupted, KeyboardInterrupt, SystemExit) as stop:
            jobs = " Its Slurm jobs go on." if plan.example.cluster.submit else ""
            log.info("The search has stopped.%s %s", jobs, _how_to_go_on(plan))
            if isinstance(stop, Interrupted):
                return
            raise
        except ValueError:  # the sweeper asks for the best trial, also if all have failed
            if study.get_trials(states=[TrialState.COMPLETE, TrialState.RUNNING]):
                raise
        _name_best(study, plan)


def _how_to_go_on(plan: SearchPlan) -> str:
    return f"To go on, repeat the command with {overrides.write('run.dir', plan.root)}."


@contextmanager
def _locked(plan: SearchPlan) -> Iterator[None]:
    """A second process would take the running trials of the first for interrupted ones."""
    with ExitStack() as stack:
        try:
            plan.record.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(plan.record.with_name(".search.lock").open("a"))
            if not lock_file(file, wait=False):
                log.warning("The file system of %s has no flock. Run only one search in it at a time.", plan.root)
        except BlockingIOError:
            raise UserError(f"Another process is searching in {plan.root}. Stop it, or name another run.dir.") from None
        except OSError as error:
            raise UserError(f"run.dir={plan.root} cannot be written: {error.strerror}. Name another folder.") from None
        stack.enter_context(forks.not_inherited(file.fileno()))
        yield


def _open_study(settings: DictConfig, plan: SearchPlan) -> tuple[BaseStorage, optuna.Study]:
    """The default storage is a journal, since SQLite is not safe on the shared file systems of clusters."""
    earlier = read_versioned(plan.record) if plan.record.exists() else {}
    name = settings.study_name or earlier.get("study") or f"{plan.root.name}-{secrets.token_hex(4)}"
    journal = plan.record.with_name("optuna.log")
    try:
        storage = RDBStorage(settings.storage) if settings.storage else JournalStorage(JournalFileBackend(str(journal)))
        study = optuna.create_study(storage=storage, study_name=name, direction=plan.direction, load_if_exists=True)
    except Exception as error:  # each database has its own kinds
        where = "hydra.sweeper.storage" if settings.storage else journal
        raise UserError(f"The study cannot be opened: {first_line(error)}\nCheck {where}.") from None
    if study.trials and not earlier:
        raise UserError(f"The study {name} holds the trials of another run.dir. Set another hydra.sweeper.study_name.")
    if study.direction.name.lower() != plan.direction:
        raise UserError(f"The study {name} is to {study.direction.name.lower()} its metric. Name a new run.dir.")
    write_versioned(plan.record, {"study": name, "settings": plan.settings})
    return storage, study


def _enqueue_unfinished(storage: BaseStorage, study: optuna.Study) -> None:
    """A study hands out its waiting trials first, with the numbers and the values that they have."""
    study_id = storage.get_study_id_from_name(study.study_name)
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        storage.set_trial_state_values(trial_id, TrialState.WAITING)


def _sweeper(settings: DictConfig, plan: SearchPlan, storage: BaseStorage, study: optuna.Study) -> Any:
    ended = sum(trial.state.is_finished() for trial in study.trials)
    if study.trials:
        log.info("%d of the %d trials have ended.", ended, settings.n_trials)
    # From the same seed, a sampler would draw its first trials again. Only QMC keeps its place in the study.
    seed = settings.sampler.get("seed")
    is_reseeded = seed is not None and not settings.sampler._target_.endswith(".QMCSampler")
    return OptunaSweeper(
        sampler=instantiate(settings.sampler, **({"seed": seed + len(study.trials)} if is_reseeded else {})),
        direction=plan.direction,
        storage=storage,
        study_name=study.study_name,
        n_trials=max(settings.n_trials, len(study.trials)) - ended,
        n_jobs=settings.n_jobs,
        max_failure_rate=plan.max_failure_rate,
        search_space=None,
        custom_search_space=None,
        params=None,
    )


def _name_best(study: optuna.Study, plan: SearchPlan) -> None:
    path, metric = plan.record.with_name(_RESULTS), plan.example.checkpoint.metric
    trials = [
        {
            "number": trial.number,
            "state": "failed" if trial.value is None else "finished" if math.isfinite(trial.value) else "collapsed",
            "value": trial.value,
            "params": trial.params,
            "folder": str(plan.root / plan.space.folder(trial.params)),
        }
        for trial in study.trials
    ]
    states = [trial["state"] for trial in trials]
    counts = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states)))
    if "finished" not in states:
        path.unlink(missing_ok=True)
        raise RunError(
            f"The search has no best trial: {counts}. Mend the cause or the space, and name a new run.dir; or raise "
            "hydra.sweeper.n_trials."
        )
    best = trials[study.best_trial.number]
    results = {
        "name": "optuna",
        "metric": metric,
        "direction": plan.direction,
        "best_trial": best["number"],
        **{f"best_{name}": best[name] for name in ("value", "params", "folder")},
    }
    # In two parts, or YAML would write the best trial's params as an alias.
    files.write_text(path, [yaml.safe_dump(part, sort_keys=False) for part in (results, {"trials": trials})])
    log.info(
        "\nTrials:     %s\nBest trial: %d, with %s %.4g\nParameters: %s\nFolder:     %s\nResults:    %s",
        *(counts, best["number"], metric, best["value"], shown(study.best_params), best["folder"], path),
    )
