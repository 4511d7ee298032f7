"""What a run may delete, and what it does when its folder or its inputs change under it."""

import errno
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlx.artifacts import files
from rlx.artifacts.run import Run
from rlx.errors import RankLostError
from tests.support import faults
from tests.support.models import save_model
from tests.support.runs import assert_same_run, checkpoints, metrics, weights, write_jsonl
from tests.support.stages import stage


@pytest.fixture
def after_step(monkeypatch):
    """Calls a function once, when a run has ended this step."""

    def arrange(step, function):
        real, pending = Run.end_step, [function]

        async def end_step(self, *metrics):
            await real(self, *metrics)
            if self.step == step and pending:
                await self._saver.wait()
                pending.pop()()

        monkeypatch.setattr(Run, "end_step", end_step)

    return arrange


def contents(folder):
    return {path: path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()}


@pytest.mark.system
def test_another_experiment_does_not_wipe_a_run_that_has_no_checkpoint_yet(rlx, small):
    rlx(*small, "run.steps=2")
    for name in ("checkpoints", "model"):
        shutil.rmtree(Path("run", name))
    Path("run/run.json").write_text(Path("run/run.json").read_text().replace("finished_step", "other"))
    before = contents("run")
    assert "optim.lr: 0.001 -> 0.5" in rlx(*small, "optim.lr=0.5", status=2)
    assert contents("run") == before
    assert "starts from its beginning" in rlx(*small, "optim.lr=0.5", "run.accept_changes=true")


@pytest.mark.system
def test_a_start_that_recorded_nothing_can_be_mended_in_place(rlx, small):
    rlx(*small, "env.reward=tests.support.rewards.always_raises", status=2)
    rlx(*small)
    assert len(metrics("run")) == 3


@pytest.mark.system
@pytest.mark.parametrize(
    ("first", "then", "kept"),
    [
        (["checkpoint.keep_top_k=null"], [], [1, 2, 3, 4, 6, 7]),
        (["checkpoint.keep_top_k=3"], [], [2, 3, 4, 6, 7]),
        (["checkpoint.mode=min"], [], [1, 2, 4, 6, 7]),
        (["checkpoint.keep_top_k=null"], ["checkpoint.keep_top_k=1"], [7]),
        (["checkpoint.keep_top_k=1"], [], [6, 7]),
        (["checkpoint.keep_top_k=null"], ["checkpoint.mode=max"], [1, 2, 3, 4, 6, 7]),
        ([], [], [6, 7]),
    ],
)
def test_what_an_earlier_start_was_told_to_keep_goes_only_when_asked(rlx, tiny, first, then, kept):
    arguments = [*stage("sft", tiny), "checkpoint.every=1", "checkpoint.metric=train/lr"]
    arguments += ["optim.warmup_steps=100"]  # so that the later step is the better one
    rlx(*arguments, *first, "run.steps=4")
    rlx(*arguments, *then, "run.steps=5")
    rlx(*arguments, *then, "run.steps=7")
    assert checkpoints("run") == kept


def test_the_users_own_files_stay(rlx, tiny):
    arguments = [*stage("sft", tiny), "checkpoint.every=1", "checkpoint.keep_top_k=0", "model.lora.rank=2"]
    rlx(*arguments, "run.steps=1")
    names = ["model/README.md", "model/gguf/q4.gguf", "model/adapter/notes.txt", "model/convert.py"]
    names += ["model/vocab.md", "model/tokenizer_stats.json", "model/probe.model"]
    names += ["checkpoints/step_1/why.txt", "rollouts/step_9.jsonl.bak", "rollouts/step_1_best_9.jsonl"]
    for path in (Path("run", name) for name in names):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    Path("run/model/link").symlink_to("nowhere")
    earlier = weights("run")
    assert "rlx did not write run/checkpoints/step_1/why.txt" in rlx(*arguments)
    assert [Path("run", name).read_text() for name in names] == ["mine"] * len(names)
    assert (checkpoints("run"), Path("run/model/link").readlink()) == ([1, 4], Path("nowhere"))
    assert any(not torch.equal(tensor, earlier[name]) for name, tensor in weights("run").items())


def replace_model(number):
    faults.die_at_write(number)
    with files.new_folder(Path("run/model"), lambda _: ["README.md"]) as folder:
        (folder / "weights").write_text("new")
    os._exit(0)


@pytest.mark.system
@pytest.mark.parametrize("number", range(1, 9))
def test_a_kill_while_a_folder_is_replaced_leaves_one_whole(child, number):
    Path("run/model").mkdir(parents=True)
    Path("run/model/README.md").write_text("mine")
    Path("run/model/weights").write_text("old")
    child(prepare=partial(replace_model, number)).result()
    files.sweep_unfinished(Path("run"))
    assert [path.name for path in Path("run").iterdir()] == ["model"]
    assert Path("run/model/README.md").read_text() == "mine"
    assert Path("run/model/weights").read_text() in ("old", "new")


@pytest.mark.system
@pytest.mark.parametrize("how", ["removed", "renamed", "replaced"])
@pytest.mark.parametrize("step", [1, 3])
def test_a_run_that_has_lost_its_folder_stops_and_writes_nothing(rlx, small, after_step, how, step):
    left = {}

    def lose():
        shutil.rmtree("run") if how == "removed" else Path("run").rename("moved")
        if how == "replaced":
            shutil.copytree("moved", "run")
        left.update(contents("."))

    after_step(step, lose)
    assert "was removed, renamed or replaced" in rlx(*small, "checkpoint.every=1", status=1)
    assert contents(".") == left
    assert Path("run").exists() == (how == "replaced")
    if how == "renamed":
        assert f"from step {step}" in rlx(*small, "checkpoint.every=1", "run.dir=moved")


@pytest.mark.system
def test_a_folder_that_became_read_only_gets_a_message(rlx, small, after_step, monkeypatch):
    real = Path.open

    def open_read_only(path, mode="r", *args, **kwargs):  # the tests may run as root, whom no mode stops
        if path.parts[0] == "run" and mode[0] in "wa":
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return real(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch:
        after_step(1, lambda: patch.setattr(Path, "open", open_read_only))
        assert "Cannot write to run: Read-only file system" in rlx(*small, "checkpoint.every=1", status=1)
    assert "from step 1" in rlx(*small, "checkpoint.every=1")


def test_the_report_that_a_kill_cost_is_written_at_the_next_start(rlx, tiny):
    rlx(*stage("sft", tiny), "run.steps=1")
    Path("run/report.html").write_text("of an earlier step")
    os.utime("run/report.html", (0, 0))
    assert "has finished" in rlx(*stage("sft", tiny), "run.steps=1")
    assert "<html" in Path("run/report.html").read_text()


def lose_a_rank(*edits):
    for edit in edits:
        edit()
    raise RankLostError("training rank 0 died.")


@pytest.mark.system
def test_a_restart_keeps_the_data_the_reward_and_the_template_that_the_start_began_with(rlx, small, after_step):
    reward, template = Path("edited_midway.py"), Path("chat.jinja")
    reward.write_text("def score(completion, row):\n    return completion.count('e')\n")
    template.write_text("{{ messages[0].content }}?")
    arguments = [*small, "env.reward=edited_midway.score", "model.chat_template=chat.jinja", "checkpoint.every=1"]
    arguments += ["data.validation=val.jsonl"]
    rlx(*arguments, "run.dir=unbroken")
    edits = [
        lambda: reward.write_text("def score(completion, row):\n    return -1\n"),
        lambda: template.write_text("say {{ messages[0].content }}"),
        lambda: write_jsonl("train.jsonl", [{"prompt": "other"}]),
        Path("val.jsonl").unlink,
    ]
    after_step(1, partial(lose_a_rank, *edits))
    assert "goes back to step 1" in rlx(*arguments)
    assert_same_run("run", "unbroken")


def test_a_supervised_run_restarts_on_its_rows(rlx, tiny, after_step):
    arguments = [*stage("sft", tiny), "checkpoint.every=1", "run.steps=2"]
    rlx(*arguments, "run.dir=unbroken")
    after_step(1, partial(lose_a_rank, Path("train.jsonl").unlink))
    assert "goes back to step 1" in rlx(*arguments)
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)


def test_an_environment_sees_its_rows_again_after_a_restart(rlx, small, after_step):
    Path("noting.py").write_text(
        "import rlx\n"
        "class Noting(rlx.Env):\n"
        "    def __init__(self): self.made, self.checked = set(), set()\n"
        "    def generate(self, split):\n"
        "        for n in range(9): self.made.add(n); yield {'prompt': f'say {n}', 'n': n}\n"
        "    def check(self, task): self.checked.add(task.row['n'])\n"
        "    async def play(self, task, chat):\n"
        "        await chat.complete(task.messages)\n"
        "        return len(self.made & self.checked)\n"
    )
    after_step(1, lose_a_rank)
    arguments = [word for word in small if not word.startswith("env")]
    rlx(*arguments, "env._target_=noting.Noting", "data.train=generated", "checkpoint.every=1")
    assert [row["train/reward"] for row in metrics("run")] == [9, 9, 9]


@pytest.mark.system
def test_a_restart_refuses_a_model_that_has_changed_meanwhile(rlx, small, after_step):
    after_step(1, partial(lose_a_rank, lambda: save_model("base", seed=1)))
    arguments = [*small, f"model.name={save_model('base')}", "checkpoint.every=1", "run.accept_changes=true"]
    assert "base is not the model that the run began with" in rlx(*arguments, status=2)


@pytest.mark.system
@pytest.mark.parametrize("in_place", [False, True])
def test_a_base_that_is_replaced_in_mid_run_reaches_neither_the_run_nor_its_model(rlx, tiny, after_step, in_place):
    def replace_base():
        if not in_place:
            shutil.rmtree("base")
        shutil.copytree(tiny("qwen3", seed=1), "base", dirs_exist_ok=True)

    arguments = [*stage("dpo", tiny), f"model.name={save_model('base')}", "model.lora.rank=2", "run.steps=2"]
    rlx(*arguments, "run.dir=unbroken")
    after_step(1, replace_base)
    rlx(*arguments)
    assert list(contents("run/model").values()) == list(contents("unbroken/model").values())


def test_untrained_tensors_are_not_taken_from_a_file_that_was_overwritten(rlx, tiny, after_step):
    path = Path(save_model("base"), "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | {"tower": torch.ones(4)}, path)
    whole, arguments = path.read_bytes(), [*stage("sft", tiny), "model.name=base", "run.steps=1"]
    after_step(1, lambda: path.write_bytes(b""))
    assert "was overwritten during the run" in rlx(*arguments, status=2)
    path.write_bytes(whole)
    assert "from step 1" in rlx(*arguments)
    assert weights("run")["tower"].tolist() == [1] * 4


def test_the_only_copy_of_the_start_model_outlives_a_failed_start(rlx, tiny):
    rlx(*stage("sft", tiny), "run.dir=first", "run.steps=1")
    arguments = [*stage("sft", tiny), "model.name=first/checkpoints/step_1", "model.lora.rank=2", "run.steps=1"]
    rlx(*arguments, "model.lora.targets=[nothing]", status=2)
    shutil.rmtree("first")
    assert "Finished 1 steps" in rlx(*arguments)


def test_links_to_other_disks_stay_links(rlx, tiny, export):
    rlx(*stage("sft", tiny), "run.steps=1")
    Path("disk/out").mkdir(parents=True)
    Path("out").symlink_to("disk/out")
    for name in ("model", "checkpoints"):
        Path("run", name).symlink_to(Path("run", name).rename(Path("disk", name).absolute()))
    rlx(*stage("sft", tiny), "run.steps=2")
    torch.testing.assert_close(export("run", "--to", "out"), weights("disk"))
    assert all(Path(name).is_symlink() for name in ("out", "run/model", "run/checkpoints"))
