"""A run never goes on from files that are not as it wrote them, and no remedy costs what can be saved."""

import asyncio
import io
import json
import os
import pickle
import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

from rlx.artifacts.checkpoints import Checkpoints
from rlx.artifacts.rollout_buffer import read_rollout_buffer, write_rollout_buffer
from rlx.errors import UserError
from rlx.records import Group, Reward, Task, TokenSequence, Trajectory
from tests.support.runs import assert_same_run, checkpoints, weights, write_jsonl
from tests.support.stages import stage
from tests.trainers.test_upgrade import assert_continued, restore

pytestmark = pytest.mark.system  # nearly all of these are whole runs

EVERY_STEP = ["checkpoint.every=1", "checkpoint.keep_top_k=null"]


def flip(path, place, bit=0):
    with Path(path).open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, place)[0] ^ 1 << bit]), place)


def follow_remedy(output):
    subprocess.run(output.splitlines()[-1], shell=True, check=True)


def test_one_changed_byte_in_any_file_is_named_and_the_checkpoint_before_gives_the_same_run(rlx, small):
    arguments = [*small, "algorithm=ppo", *EVERY_STEP]
    rlx(*arguments, "run.dir=unbroken")
    rlx(*arguments, "run.steps=2")
    paths = [path for path in Path("run/checkpoints/step_2").rglob("*") if path.is_file()]
    assert len(paths) == 5
    for path in paths:
        place = path.read_bytes().index(b'"step": 2') + 8 if path.name == "state.json" else path.stat().st_size // 2
        flip(path, place)
        output = rlx(*arguments, status=2)
        assert f"{path} is damaged" in output
        assert "before it is run/checkpoints/step_1." in output
        flip(path, place)
    flip(paths[0], 30)
    follow_remedy(rlx(*arguments, status=2))
    assert "from step 1" in rlx(*arguments)
    assert_same_run("run", "unbroken")
    assert Path("run/checkpoints/damaged_step_2").exists()


def test_no_change_to_a_byte_of_the_state_gives_another_state(rlx, small):
    rlx(*small, "run.steps=1")
    saved, path = Checkpoints(Path("run/checkpoints")), Path("run/checkpoints/step_1/state.json")
    whole, refused = saved.newest(), 0
    for place in range(size := path.stat().st_size):
        flip(path, place, bit := place % 7)
        try:
            assert saved.newest() == whole
        except UserError:
            refused += 1
        flip(path, place, bit)
    assert refused > 0.95 * size  # the rest are white space, or digits beyond a float's precision


def test_no_change_to_a_byte_of_the_backlog_gives_other_groups():
    task, path = Task("train:0", "", [], None, {}, ""), Path("backlog.safetensors")
    sequence = TokenSequence(np.arange(6, dtype=np.int32), np.arange(6) > 2)
    played = {"logprobs": -np.ones(3, np.float32), "versions": np.zeros(3, np.int32), "reward": Reward(0.5)}
    trajectory = Trajectory(sequences=[sequence], messages=[], finish_reason="stop", turns=1, **played)
    write_rollout_buffer(path, {0: Group(task, 0, "scored", [trajectory], [])}, {})
    whole, refused = repr(read_rollout_buffer(path, {}, lambda _: (0, task))), 0
    for place in range(size := path.stat().st_size):
        flip(path, place, bit := place % 8)
        try:
            assert repr(read_rollout_buffer(path, {}, lambda _: (0, task))) == whole
        except UserError:
            refused += 1
        flip(path, place, bit)
    assert refused > 0.95 * size


def test_the_offer_skips_damaged_checkpoints_and_covers_missing_files(rlx, tiny, export):
    arguments = [*stage("sft", tiny), *EVERY_STEP]
    rlx(*arguments)
    expected = weights("run")
    Path("run/checkpoints/step_4/state.json").unlink()
    Path("run/checkpoints/step_3/policy/__0_0.distcp").unlink()
    assert "before it, run/checkpoints/step_2." in export("run", "--to", "new")[1]
    assert "__0_0.distcp is missing" in rlx(*arguments, "model.name=run/checkpoints/step_3", "run.dir=next", status=2)
    follow_remedy(rlx(*arguments, "run.steps=5", status=2))
    assert checkpoints("run") == [1, 2]
    rlx(*arguments, "run.steps=5")
    torch.testing.assert_close(export("run/checkpoints/step_4", "--to", "new"), expected, rtol=0, atol=0)


def test_a_damaged_older_checkpoint_neither_stops_the_run_nor_is_deleted(rlx, tiny):
    arguments = [*stage("sft", tiny), "checkpoint.every=1", "checkpoint.keep_top_k=2"]
    rlx(*arguments, "run.steps=2")
    Path("run/checkpoints/step_1/state.json").write_text("")
    assert rlx(*arguments, "run.steps=5").count("step_1 is not pruned") == 1
    assert checkpoints("run")[0] == 1


def test_a_newer_checkpoint_asks_for_an_upgrade(rlx, small):
    rlx(*small, "run.steps=1")
    state = Path("run/checkpoints/step_1/state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    assert "Upgrade rlx" in rlx(*small, status=2)


def test_damage_to_the_tensors_of_the_first_release_is_found_by_their_crcs(rlx):
    arguments, path = restore("sft"), Path("run/checkpoints/step_2/policy/__0_0.distcp")
    whole = path.read_bytes()
    path.write_bytes(whole[:8192] + bytes(4096) + whole[8192 + 4096 :])
    assert f"{path} is damaged" in rlx(*arguments, status=2)
    path.write_bytes(whole)
    index = dcp.FileSystemReader(path.parent).read_metadata()
    for place in random.Random(0).sample(list(index.storage_data.values()), 10):
        tensor = torch.load(io.BytesIO(whole[place.offset :][: place.length]))
        start = whole.index(b"data/0", place.offset)
        flip(path, first := whole.index(tensor.numpy().tobytes(), start))
        with pytest.raises(UserError, match="is damaged"):
            asyncio.run(Checkpoints(Path("run/checkpoints")).check_weights(2))
        flip(path, first)
    rlx(*arguments)
    assert_continued("sft")


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def plant_in_index(folder):
    (folder / ".metadata").write_bytes(pickle.dumps(Touch()))


def plant_in_place_of_a_tensor(folder):
    """torch unpickles each entry that is no tensor, whatever the reader expects under its name."""
    state = {name: Touch() for name in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata}
    shutil.rmtree(folder)
    dcp.save(state, checkpoint_id=folder, no_dist=True)


@pytest.mark.parametrize("plant", [plant_in_index, plant_in_place_of_a_tensor])
@pytest.mark.parametrize("with_checksums", [False, True])
def test_loading_a_checkpoint_runs_no_pickle(rlx, export, plant, with_checksums, monkeypatch):
    arguments = restore("sft")
    plant(Path("run/checkpoints/step_2/policy"))
    if with_checksums:  # which whoever wrote the checkpoint can make to fit
        monkeypatch.setattr("rlx.artifacts.checkpoints._check_first_release_files", lambda _: None)
    outputs = [
        rlx(*arguments, status=2),
        rlx(*arguments, "model.name=run/checkpoints/step_2", "run.dir=next", status=2),
        export("run", "--to", "new")[1],
    ]
    assert all("never stores and does not run" in output for output in outputs)
    assert not Path("ran").exists()


def test_a_checkpoints_own_config_cannot_trust_its_code(rlx, export):
    arguments = restore("sft")
    Path("base_model/theirs.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')\nraise ValueError('ran')")
    config = json.loads(Path("base_model/config.json").read_text())
    theirs = {"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}
    Path("base_model/config.json").write_text(json.dumps(config | theirs))
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    saved["model"]["trust_remote_code"] = True
    Path("run/config.yaml").write_text(yaml.safe_dump(saved))
    assert "own code" in rlx(*arguments, "model.name=run/checkpoints/step_2", "run.dir=next", status=2)
    assert "--trust-remote-code" in export("run", "--to", "new")[1]
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "content", ["", None, *(pytest.param(text, marks=pytest.mark.matrix) for text in ("[]", '{"format_version": 1}'))]
)
def test_a_lost_manifest_costs_no_checkpoint(rlx, small, content):
    rlx(*small, "run.dir=unbroken")
    rlx(*small, "run.steps=2")
    Path("run/run.json").unlink() if content is None else Path("run/run.json").write_text(content)
    output = rlx(*small, status=2)
    assert "run.accept_changes=true" in output
    assert not re.search("remove|delete", output, re.IGNORECASE)
    rlx(*small, "run.accept_changes=true", "checkpoint.keep_top_k=0")
    assert checkpoints("run") == [2, 3]
    assert_same_run("run", "unbroken")


def test_emptied_records_of_a_training_run_cost_only_themselves(rlx, small):
    arguments = [*small, "data.validation=val.jsonl"]
    rlx(*arguments, "run.steps=1")
    for path in [*Path("run/rollouts").iterdir(), Path("run/metrics.jsonl"), Path("run/ledger.jsonl")]:
        path.write_text("")
    assert "Finished 3 steps" in rlx(*arguments)


def test_an_evaluation_does_not_go_on_from_damaged_rollouts(rlx, tiny):
    write_jsonl("tasks.jsonl", [{"prompt": f"say {n}"} for n in range(4)])
    arguments = [
        *("algorithm=eval", f"model.name={tiny()}", "data.validation=tasks.jsonl", "algorithm.prompts_per_step=2"),
        *("env=function", "env.reward=tests.support.rewards.zero", "generation.max_new_tokens=4", "run.dir=run"),
    ]
    rlx(*arguments)
    Path("run/results.json").unlink()
    path = Path("run/rollouts/val_step_1.jsonl")
    whole = path.read_text()
    for damaged in ("", whole.replace('"reward": 0.0', '"reward": 1.0')):
        path.write_text(damaged)
        assert f"{path} is missing or damaged" in rlx(*arguments, status=2)
    path.write_text(whole)
    assert "Evaluated 4 prompts" in rlx(*arguments)
