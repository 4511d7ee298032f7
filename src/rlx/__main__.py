"""`python -m rlx`: Hydra composes the config, and the runner runs it."""

import logging
import os
import shutil
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from rlx import runner
from rlx.artifacts.console import log_to_console
from rlx.artifacts.run_folder import new_run_dir
from rlx.cluster.slurm.job import JobRecord
from rlx.config import compose, overrides, store, sweep
from rlx.config.arguments import redacted_arguments, secrets_in
from rlx.config.command_line import CommandLine
from rlx.config.completion import completion_script
from rlx.config.help import help_text
from rlx.config.schema import Config, flatten, to_dict
from rlx.config.secrets import Secrets, conceal_tracebacks, concealed, concealing_errors, exempt_from_concealing
from rlx.errors import Interrupted, UserError, exit_on_error, first_line
from rlx.search.objective import objective
from rlx.search.plan import check_release, is_search
from rlx.text import shell_command


def main() -> None:
    if not sys.argv[1:] or {"-h", "--help"} & set(sys.argv):
        print(help_text())
        return
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them and exit
    log_to_console()
    conceal_tracebacks()
    Secrets().activate()
    with exit_on_error(), concealing_errors(), overrides.plain_errors():
        command_line = CommandLine.parse(sys.argv[1:])
        if command_line.flags.shell_completion and command_line.overrides != ["query=bash"]:
            print(completion_script(command_line.overrides))
            return
        secrets_in(command_line.overrides).activate()
        compose.register(command_line.flags.config_dir)
        sys.argv[1:] = command_line.for_hydra()
        _run_jobs(command_line)


def _run_jobs(command_line: CommandLine) -> None:
    """Hydra raises the first failure of a sweep only at the end, when another member's secrets are active."""
    secrets_of_failures = []

    def run(composed: DictConfig) -> float | None:
        try:
            return _run_job(command_line, composed)
        except Exception:
            secrets_of_failures.append(Secrets.active())
            raise

    try:
        hydra.main(str(store.CONF_DIR), "config", version_base="1.3")(run)()
    finally:
        if secrets_of_failures:
            secrets_of_failures[0].activate()


def _run_job(command_line: CommandLine, composed: DictConfig) -> float | None:
    """A member of a sweep that has finished returns its best `checkpoint.metric`, for Hydra's sweeper."""
    job = HydraConfig.get()
    in_sweep = job.mode == RunMode.MULTIRUN
    log_to_console()
    try:
        # A sweep goes on to its other members.
        with nullcontext() if in_sweep else exit_on_error(), concealing_errors():
            folder = _member_folder(job, command_line) if in_sweep else ""
            config = compose.checked_config(composed, job, folder)
            if in_sweep:
                root = Path(job.sweep.dir)
                sweep.move_into_sweep(config, root, folder)
            else:
                root = Path(config.run.dir or new_run_dir(str(config.run.name)))
                config.run.dir = str(root)
            if not config.cluster.submit and not config.dry_run:
                JobRecord(Path(str(config.run.dir)).expanduser()).refuse_if_active()
            runner.launch(config, _resume_command(command_line, root, in_sweep))
            if in_sweep:
                return objective(Path(str(config.run.dir)), config.checkpoint)
    except Interrupted as interruption:
        if interruption.signal == signal.SIGUSR2 and callable(requeue := signal.getsignal(signal.SIGUSR2)):
            requeue(signal.SIGUSR2, None)  # submitit's own, under one of its stock launchers
        if interruption.signal:  # as SystemExit, which also ends a sweep
            raise SystemExit(128 + interruption.signal) from None
    return None


def _member_folder(job: Any, command_line: CommandLine) -> str:
    name = sweep.member_name(overrides.of_job(job), sweep.varied_keys(job, command_line.overrides))
    return dict(map(tuple, job.callbacks.check_sweep.renamed)).get(name, name)


def _resume_command(command_line: CommandLine, run_dir: Path, in_sweep: bool) -> str:
    arguments = [argument for argument in command_line.arguments if not argument.lstrip("+").startswith("run.dir=")]
    arguments = redacted_arguments(arguments, secrets_in(arguments) if in_sweep else None)
    command = shell_command([_python(), "-m", "rlx", *arguments, overrides.write("run.dir", run_dir)])
    exempt_from_concealing(command)
    return command


def _python() -> str:
    """Return how the user's shell reaches this interpreter. `make run` does not activate its virtualenv."""
    if shutil.which("python") == sys.executable:
        return "python"
    path = Path(sys.executable)
    return str(path.relative_to(Path.cwd()) if path.parent.parent.is_relative_to(Path.cwd()) else path)


@contextmanager
def _ending_on_any_error() -> Iterator[None]:
    """Hydra would turn an exception into a warning, and run the sweep unchecked."""
    try:
        yield
    except Exception:
        raise SystemExit(concealed(traceback.format_exc())) from None


def _choose_submitting_launcher(config: DictConfig) -> None:
    if not config.hydra.launcher._target_.endswith(".BasicLauncher"):
        raise UserError("cluster=slurm submits the jobs itself. Remove hydra/launcher, or choose cluster=local.")
    config.hydra.launcher._target_ = "hydra_plugins.rlx_launcher.SubmittingLauncher"


def _refuse_pickled_secrets(config: DictConfig, member: Config) -> None:
    """submitit's launchers write the arguments and the recipes into the sweep's folder, as they are."""
    if "submitit" not in config.hydra.launcher._target_:
        return
    secrets, values = Secrets.active(), flatten(to_dict(member))
    safe = replace(secrets, interpolated={}).concealed(values)
    if keys := [key for key in values if safe[key] != values[key] and key not in secrets.interpolated]:
        raise UserError(
            f"This hydra/launcher would save the secret in {', '.join(keys)}. Export it and write ${{oc.env:NAME}} in "
            "single quotes, or use cluster=slurm."
        )


class CheckSweep(Callback):
    """This callback starts a sweep only if every member passes its checks, and reports each member that fails.

    Where a member's folder differs from its name, the jobs read that in `hydra.callbacks.check_sweep.renamed`.
    """

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _ending_on_any_error(), exit_on_error(), concealing_errors(), overrides.plain_errors():
            if is_search(config):  # which makes its own checks
                check_release()
                config.hydra.sweeper._target_ = "hydra_plugins.rlx_sweeper.SearchSweeper"
                return
            members = sweep.members(config)
            first = members[0].config
            root = Path(first.run.dir or new_run_dir(str(first.run.name)))
            for member in members:
                member.secrets.activate()
                _refuse_pickled_secrets(config, member.config)
                sweep.move_into_sweep(member.config, root, member.folder)
                if first.dry_run:
                    runner.launch(member.config, "")
                    print()
                else:
                    runner.try_out(member.config)
            if any(member.config.cluster.submit for member in members):
                _choose_submitting_launcher(config)
        if first.dry_run:
            raise SystemExit(0)
        if config.hydra.sweeper._target_.endswith(".BasicSweeper"):
            config.hydra.sweeper._target_ = "hydra_plugins.rlx_sweeper.ConcealingSweeper"
        config.hydra.sweep.dir = str(root)
        config.hydra.overrides.hydra.append(overrides.write("hydra.sweep.dir", root))
        pairs = [
            f"[{overrides.quoted(member.name)},{overrides.quoted(member.folder)}]"
            for member in members
            if member.name != member.folder
        ]
        config.hydra.overrides.hydra.append(f"+hydra.callbacks.check_sweep.renamed=[{','.join(pairs)}]")

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        job_return.overrides = redacted_arguments(job_return.overrides or [])  # Hydra prints those of a failed job
        is_in_sweep = config.hydra.mode == RunMode.MULTIRUN and not is_search(config)  # a search reports its trials
        if job_return.status == JobStatus.FAILED and is_in_sweep:
            logging.getLogger("rlx").error("This member of the sweep failed: %s", first_line(job_return._return_value))


if __name__ == "__main__":
    main()
