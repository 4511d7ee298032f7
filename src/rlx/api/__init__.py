"""`rlx.train` and `rlx.evaluate` build the same run as the command line does, from Python objects."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rlx import runner
from rlx.api import process_state
from rlx.api.call import Call
from rlx.api.event_loop import lasting_loop
from rlx.api.result import Result
from rlx.api.translation import translate
from rlx.artifacts.console import log_to_console
from rlx.artifacts.run_folder import new_run_dir
from rlx.cluster.slurm.job import JobRecord
from rlx.config import compose, given
from rlx.config.arguments import secrets_in
from rlx.config.secrets import Secrets, concealing_errors
from rlx.envs.base import Env
from rlx.errors import Interrupted, RunError

PathLike = str | os.PathLike[str]
Function = Callable[..., Any] | str  # or its dotted path

# To end the process at a second Ctrl-C would take a notebook's variables with it.
_CALLER = runner.Caller(second_interrupt=signal.default_int_handler, new_loop=lasting_loop)


def train(
    recipe: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: PathLike | None = None,
    data: Any = None,
    validation: Any = None,
    reward: Function | Sequence[Function] | Mapping[str, Function] | None = None,
    env: Env | type[Env] | str | None = None,
    loss: Function | None = None,
    advantage: Function | None = None,
    callbacks: Function | Sequence[Function] | None = None,
) -> Result:
    """Train a model, or resume the run in `run.dir`.

    Args:
        recipe: The name of a recipe, or the path of its file.
        overrides: Values by dotted key, and options by group, as in {"optim.lr": 1e-5, "algorithm": "dapo"}.
        model: A hub id, a folder or a checkpoint.
        data: A list of rows, a `Dataset`, or anything that `data.train` takes.
        validation: The same, for validation.
        reward: f(completion, row), or a batch function as TRL's. Several, in a list or by name, are added up.
        env: An `rlx.Env`, its class, or the name of a built-in one.
        loss: f(inputs: rlx.LossInputs), which returns a loss for each token.
        advantage: f(group: rlx.ScoredGroup), which returns a number for each episode.
        callbacks: Each f(step, metrics) may add metrics, and finishes the run by returning True.

    Raises:
        rlx.UserError: The config, the data or your code has a mistake.
        rlx.RunError: The run cannot go on for another reason.
        KeyboardInterrupt: The run was interrupted, and has been saved.
    """
    return _run(Call("train", recipe, overrides, model, data, validation, reward, env, loss, advantage, callbacks))


def evaluate(
    recipe: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: PathLike | None = None,
    data: Any = None,
    validation: Any = None,
    reward: Function | Sequence[Function] | Mapping[str, Function] | None = None,
    env: Env | type[Env] | str | None = None,
    loss: Function | None = None,
    advantage: Function | None = None,
    callbacks: Function | Sequence[Function] | None = None,
) -> Result:
    """Evaluate a model on the validation data, or on `data` if there is none. The arguments are those of `train`.

    The results are the last row of the returned metrics.
    """
    return _run(Call("evaluate", recipe, overrides, model, data, validation, reward, env, loss, advantage, callbacks))


def _run(call: Call) -> Result:
    try:
        with process_state.restored(), concealing_errors():
            log_to_console()
            Secrets().activate()
            return _launch(call)
    except RunError as error:  # the message says it all, and rlx's frames would bury it
        raise error.with_traceback(None) from None
    except Interrupted as interruption:
        number = interruption.signal or 0
    # The run is saved. What comes after this call must not run as if it had finished.
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _launch(call: Call) -> Result:
    with compose.private_hydra():
        translation = translate(call)
        secrets_in(translation.arguments).activate()
    with translation.described_objects() as objects, given.providing(objects):
        with compose.private_hydra():
            config = compose.load_config(translation.arguments)
        config.run.dir = config.run.dir or str(new_run_dir(str(config.run.name)))
        runs_here = not config.cluster.submit and not config.dry_run
        if runs_here:
            JobRecord(Path(config.run.dir).expanduser()).refuse_if_active()
        try:
            with process_state.libraries_restored() if runs_here else nullcontext():
                config = runner.launch(config, call.to_resume(config.run.dir), _CALLER)
        except Interrupted as interruption:
            if interruption.signal:  # and not cluster.time, which the caller asked for
                raise
    result = Result.of(config)
    result.show()
    return result
