"""A failure of an outside tool costs a copy of the metrics, and never the run."""

import sys
from pathlib import Path
from unittest import mock

from rlx.artifacts.loggers import LoggedRun, TensorBoardLogger, WandbLogger
from rlx.config.loggers import TensorBoardConfig, WandbConfig

RUN = LoggedRun("id", "name", Path(), {}, first_step=1)


def wandb_logger(monkeypatch, **step):
    """The real client runs in tests/systems/test_wandb.py. This one has the faults that a test cannot cause there."""
    client, read_step = mock.Mock(), mock.PropertyMock(**step)
    type(client).step = read_step
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock(init=lambda **_: client))
    return WandbLogger(WandbConfig(), run=RUN), client, read_step


def test_wandb_is_asked_for_its_step_once_and_gets_only_later_steps(monkeypatch):
    logger, client, read_step = wandb_logger(monkeypatch, return_value=3)
    for step in range(1, 6):
        logger.log({"step": step})
    assert [call.kwargs["step"] for call in client.log.call_args_list] == [3, 4, 5]
    assert read_step.call_count == 1


def test_each_kind_of_failure_of_wandb_is_one_warning_and_later_steps_still_go(monkeypatch, caplog):
    logger, client, _ = wandb_logger(monkeypatch, side_effect=TimeoutError("no answer"))
    client.log.side_effect = [BrokenPipeError("gone"), BrokenPipeError("gone"), None]
    client.finish.side_effect = RuntimeError("cannot finish")
    for step in range(1, 4):
        logger.log({"step": step})
    logger.close(failed=False)
    assert client.log.call_count == 3
    assert [caplog.text.count(cause) for cause in ("no answer", "gone", "cannot finish")] == [1, 1, 1]


def test_a_failure_of_tensorboard_is_a_warning(caplog):
    logger = TensorBoardLogger(TensorBoardConfig(), run=RUN)
    with mock.patch("torch.utils.tensorboard.SummaryWriter.flush", side_effect=OSError("stale file handle")):
        logger.log({"step": 1, "train/reward": 0.5})
    logger.close(failed=False)
    assert "TensorBoard failed" in caplog.text
