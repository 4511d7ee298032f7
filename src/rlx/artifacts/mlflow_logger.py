"""`logger=mlflow` copies the config and the metrics to an MLflow tracking server, or to a local store."""

import logging
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from rlx.artifacts.files import Journal
from rlx.artifacts.loggers import ErrorSuppressor, LoggedRun
from rlx.config.loggers import MlflowConfig
from rlx.config.schema import flatten
from rlx.errors import UserError, first_line
from rlx.records import Metrics
from rlx.seeds import derive_seed

log = logging.getLogger(__name__)

_RUN_ID = "rlx.run_id"  # the tag by which a resume finds its run
_LONGEST_NAME, _LONGEST_VALUE = 220, 6000  # MLflow's limits, the first less room for a hash and a prefix
_CLOSING_SECONDS = 60.0
_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    # By default, MLflow tries one request for over four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


class MlflowLogger:
    """This logger keeps one MLflow run through all resumes. A thread sends, so a slow server holds up no step."""

    def __init__(self, config: MlflowConfig, *, run: LoggedRun) -> None:
        for name, value in _VARIABLES.items():
            os.environ.setdefault(name, value)
        import mlflow

        local_store = f"sqlite:///{run.folder.absolute() / 'mlflow.db'}"
        try:
            self._client = mlflow.MlflowClient(config.tracking_uri or os.getenv("MLFLOW_TRACKING_URI") or local_store)
            stored = self._open_run(config, run)
        except Exception as error:  # each kind of store has its own
            raise UserError(
                f"MLflow did not start: {first_line(error)}\nCheck logger.mlflow.tracking_uri or MLFLOW_TRACKING_URI. "
                "Without either, it writes to the run folder."
            ) from None
        self._id = stored.info.run_id
        self._last_step = stored.data.metrics.get("step", -1)
        self._errors = ErrorSuppressor("MLflow")
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="mlflow")
        for metrics in Journal(run.folder / "metrics.jsonl"):  # the last of which a kill may have kept from MLflow
            self.log(metrics)

    def _open_run(self, config: MlflowConfig, run: LoggedRun) -> Any:
        from mlflow.entities import Param, RunTag

        experiment = self._experiment_id(config.experiment or os.getenv("MLFLOW_EXPERIMENT_NAME") or "rlx")
        found = self._client.search_runs([experiment], f"tags.`{_RUN_ID}` = '{run.id}'")
        stored = found[0] if found else self._client.create_run(experiment, tags={_RUN_ID: run.id}, run_name=run.name)
        params = {mlflow_name(key): str(value)[:_LONGEST_VALUE] for key, value in flatten(run.config).items()}
        earlier = stored.data.params
        # A parameter cannot change, so a tag holds the value with which the run was resumed.
        tags = {mlflow_name(name): value for name, value in config.tags.items()} | {
            f"resumed.{key}": value
            for key, value in params.items()
            if earlier.get(key, value) != value or f"resumed.{key}" in stored.data.tags
        }
        self._client.log_batch(
            stored.info.run_id,
            params=[Param(key, value) for key, value in params.items() if key not in earlier],
            tags=[RunTag(name, value) for name, value in tags.items()],
            synchronous=True,
        )
        self._client.update_run(stored.info.run_id, status="RUNNING")
        return stored

    def _experiment_id(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if not (experiment := self._client.get_experiment_by_name(name)):
            try:
                return self._client.create_experiment(name)
            except MlflowException:  # another member of a sweep may have been quicker
                if not (experiment := self._client.get_experiment_by_name(name)):
                    raise
        return experiment.experiment_id

    def log(self, metrics: Metrics) -> None:
        if metrics["step"] > self._last_step:  # MLflow has any steps that are run again after a kill
            self._sender.submit(self._send, dict(metrics), int(time.time() * 1000))

    def _send(self, metrics: Metrics, milliseconds: int) -> None:
        from mlflow.entities import Metric

        step = int(metrics["step"])
        with self._errors.as_warnings():
            batch = [Metric(mlflow_name(name), float(value), milliseconds, step) for name, value in metrics.items()]
            self._client.log_batch(self._id, metrics=batch, synchronous=True)

    def close(self, failed: bool) -> None:
        def end_run() -> None:
            with self._errors.as_warnings():
                self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

        if not wait([self._sender.submit(end_run)], _CLOSING_SECONDS).done:
            log.warning("MLflow is too slow to take the last steps; metrics.jsonl has them all.")
        self._sender.shutdown(wait=False, cancel_futures=True)


def mlflow_name(name: str) -> str:
    """Return a name that MLflow takes, such as `val/pass_at_4` for `val/pass@4`.

    A hash keeps apart those that had to be cut or cleaned.
    """
    name = name.replace("@", "_at_")
    parts = re.sub(r"[^/\w. :-]", "_", name)[:_LONGEST_NAME].split("/")
    safe = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)  # a name must be a normal path
    return name if safe == name else f"{safe}-{derive_seed(name):016x}"
