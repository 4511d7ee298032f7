"""The real W&B client, offline."""

import json
import struct
from pathlib import Path

import pytest

from tests.support.runs import metrics

pytestmark = pytest.mark.system

_BLOCK, _HEAD = 32768, 7


def records(path):
    """A .wandb file is a LevelDB log of protobuf records, after a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pieces = path.read_bytes(), _HEAD, b""
    while position + _HEAD <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + _HEAD : position + _HEAD + length]
        position += _HEAD + length
        if (left := -position % _BLOCK) < _HEAD:
            position += left
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def logged(folder):
    """The runs that were opened, and the reward at each step."""
    found = [record for path in sorted(Path(folder).glob("wandb/offline-*/*.wandb")) for record in records(path)]
    rewards = [
        (record.history.step.num, json.loads(item.value_json))
        for record in found
        for item in record.history.item
        if "train/reward" in (item.key, *item.nested_key)
    ]
    return [record.run for record in found if record.HasField("run")], rewards


def test_a_resumed_run_stays_the_same_wandb_run(child, small):
    arguments = [
        *small,
        "logger=[wandb,tensorboard]",
        "logger.wandb.offline=true",
        "logger.wandb.project=p",
        "run.name=n",
    ]
    for steps in (2, 4):
        result = child(*arguments, f"run.steps={steps}").result()
        assert result.status == 0, result.output
    runs, rewards = logged("run")
    assert len(runs) >= 2
    assert {(run.run_id, run.project, run.display_name) for run in runs} == {(runs[0].run_id, "p", "n")}
    assert rewards == [(row["step"], row["train/reward"]) for row in metrics("run")]
    assert list(Path("run/tensorboard").iterdir())


def test_each_member_of_a_sweep_is_its_own_wandb_run(child, small):
    result = child("-m", *small, "logger=wandb", "logger.wandb.offline=true", "run.seed=1,2").result()
    assert result.status == 0, result.output
    first, second = (logged(f"run/run.seed={seed}") for seed in (1, 2))
    assert first[0][0].run_id != second[0][0].run_id
    assert len(first[1]) == len(second[1]) == 3
