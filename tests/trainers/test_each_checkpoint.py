"""`model.name=RUN/checkpoints/*` evaluates each checkpoint once, and no evaluation leaves weights behind."""

import json
import re
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from rlx import each_checkpoint, runner
from rlx.builder import temporary_model
from rlx.errors import Interrupted
from tests.support.configs import checked
from tests.support.engines import SIZES
from tests.support.runs import call_main, checkpoints, metrics, read_jsonl, write_jsonl

pytestmark = pytest.mark.system  # nearly all of these are whole runs

EACH = "model.name=trained/checkpoints/*"
TASKS = [
    *("data.validation=val.jsonl", "env=function", "env.reward=tests.support.rewards.vowels", "env.workers=1"),
    *("generation.max_new_tokens=8", "validation.temperature=1", "cluster.gpus_per_node=0"),
]
EVALUATE = ["algorithm=eval", *TASKS, EACH, "run.dir=evals"]


def training(model):
    """Steps 5, 10 and 11 are saved, whose names sort in another order."""
    rows = [{"prompt": f"say {n}", "completion": "aeiou"[n % 5] * 7, "answer": n} for n in range(12)]
    write_jsonl("train.jsonl", rows[3:])
    write_jsonl("val.jsonl", rows[:3])
    return [
        *("algorithm=sft", f"model.name={model}", "data.train=train.jsonl", *TASKS, "validation.by_reward=true"),
        *("algorithm.prompts_per_step=3", "optim.lr=1e-2", "run.steps=11", "run.validate_every=5"),
        *("checkpoint.every=5", "checkpoint.keep_top_k=null", "run.dir=trained"),
    ]


@pytest.fixture(scope="module")
def _trained_once(tiny, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("trained"))
        assert call_main([*training(tiny()), "model.lora.rank=2"]) == 0
    return folder


@pytest.fixture
def trained(_trained_once):
    shutil.copytree(_trained_once, ".", dirs_exist_ok=True)


@pytest.fixture
def launched(monkeypatch):
    """The configs of the evaluations that would start. None does."""
    configs = []
    monkeypatch.setattr(runner, "run", lambda config, *_: configs.append(config))
    return configs


def weights_in(folder):
    return [path for path in Path(folder).rglob("*") if path.suffix in (".safetensors", ".unfinished")]


def table(output):
    """The text of each row, by its step."""
    rows = re.findall(r"^ +(\d+)(?: +(.*))?$", output.rpartition("Results by step")[2], re.MULTILINE)
    return {int(step): text for step, text in rows}


def assert_scores_what_was_validated(output, steps=(5, 10, 11)):
    for step in steps:
        validated = read_jsonl(f"trained/rollouts/val_step_{step}.jsonl")
        assert read_jsonl(f"evals/step_{step}/rollouts/val_step_1.jsonl") == validated
        assert table(output)[step].startswith(f"{sum(line['reward'] for line in validated) / 3:.3f} (")
    assert len({Path(f"trained/rollouts/val_step_{step}.jsonl").read_text() for step in (0, 5, 10)}) == 3
    assert not weights_in("evals")


def test_each_checkpoint_is_evaluated_once_and_in_order(rlx, trained):
    shutil.move("trained/checkpoints/step_11", "later")
    output = rlx(*EVALUATE)
    assert re.findall(r"Evaluating trained/checkpoints/step_(\d+)", output) == ["5", "10"]

    shutil.move("later", "trained/checkpoints/step_11")
    shutil.rmtree("trained/checkpoints/step_5")
    Path("evals/step_5/.weights.0a.unfinished/model").mkdir(parents=True)  # as a killed job leaves it
    output = rlx(*EVALUATE)
    assert re.findall(r"Evaluating trained/checkpoints/step_(\d+)", output) == ["11"]
    assert list(table(output)) == [5, 10, 11]
    assert_scores_what_was_validated(output)
    assert "keeps only some" not in output
    assert "has finished" in rlx(*EVALUATE, "model.name=trained/checkpoints/step_5", "run.dir=evals/step_5")

    refusal = rlx(*EVALUATE, "generation.max_new_tokens=9", status=2)
    assert "evals/step_5 was evaluated with other settings:\n  generation.max_new_tokens: 8 -> 9" in refusal
    shutil.rmtree("trained/checkpoints/step_10")
    shutil.copytree("trained/checkpoints/step_11", "trained/checkpoints/step_10")
    assert "is not the model that the run began with" in rlx(*EVALUATE, status=2)


def test_a_checkpoint_that_is_pruned_meanwhile_is_named(rlx, trained, monkeypatch):
    def prune_and_export(*arguments, export=temporary_model.export):
        for step in (5, 10):
            shutil.rmtree(f"trained/checkpoints/step_{step}")
        export(*arguments)

    monkeypatch.setattr(temporary_model, "export", prune_and_export)
    output = rlx(*EVALUATE, "model.name='trained/checkpoints/step_*[05]'")
    assert table(output) == dict.fromkeys([5, 10], "pruned by its run before it was evaluated")
    assert not weights_in("evals")


def test_a_damaged_checkpoint_does_not_hold_up_the_others(rlx, trained):
    for step in (10, 11):
        next(Path(f"trained/checkpoints/step_{step}/policy").glob("*.distcp")).write_bytes(b"")
    output = rlx(*EVALUATE, "model.name=trained/checkpoints/step_1?", status=2)
    assert [text.startswith("failed: ") for text in table(output).values()] == [True, True]
    assert "could not be evaluated, for the causes above: trained/checkpoints/step_10, trained/" in output
    assert not weights_in("evals")


def test_any_other_failure_ends_the_command_and_leaves_no_weights(rlx, trained):
    output = rlx(*EVALUATE, "env.reward=tests.support.rewards.always_raises", status=2)
    assert table(output)[5].startswith("failed: Every validation episode failed")
    assert table(output)[10] == "not evaluated yet"
    assert not weights_in("evals")


def test_a_run_that_kept_only_some_checkpoints_is_said_to(rlx, trained):
    config = Path("trained/config.yaml")
    config.write_text(config.read_text().replace("keep_top_k: null", "keep_top_k: 1"))
    assert "keeps only some" not in rlx(*EVALUATE, "dry_run=true")
    shutil.rmtree("trained/checkpoints/step_5")
    output = rlx(*EVALUATE, "dry_run=true", "cluster.gpus_per_node=1", "cluster.gpu_memory_gb=80")
    assert "its best 1 by val/loss and its newest (checkpoint.keep_top_k=1). These steps are pruned: 5." in output
    assert "left to evaluate: 10, 11." in output
    assert "by its config.json" in output
    assert not Path("evals").exists()


def test_the_folder_is_the_same_each_time_unless_one_is_named(trained):
    assert checked(*EVALUATE[:-1], "run.name=aime").run.dir == "trained/evaluations/aime"


def test_a_sweep_gives_each_member_its_steps(rlx, trained, launched):
    rlx("-m", *EVALUATE, "model.name=trained/checkpoints/step_1?", "run.seed=1,2")
    folders = [f"evals/run.seed={seed}/step_{step}" for seed in (1, 2) for step in (10, 11)]
    assert [config.run.dir for config in launched] == folders


def test_the_evaluations_share_the_time_limit(trained, launched, monkeypatch):
    config = checked(*EVALUATE, "cluster.time=100")
    clock = iter([0, 0, 4000, 6000])
    monkeypatch.setattr(each_checkpoint, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with pytest.raises(Interrupted):
        runner.launch(config, "")
    assert [config.cluster.seconds for config in launched] == [6000, 2000]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["algorithm=grpo"], "only algorithm=eval takes"),
        (["model.name=*/checkpoints/*"], "wildcard before its last part"),
        (["model.name=traned/checkpoints/*"], "traned/checkpoints does not exist"),
        (["model.name=trained/*"], "matches no checkpoint. Write RUN/checkpoints/*"),
        (["model.name=trained/checkpoints/step_7*"], "holds step_5, step_10, step_11"),
        (["run.dir=trained/checkpoints"], "among the checkpoints"),
        (["run.dir=trained"], "is a run, and cannot hold others"),
        (["cluster=slurm", "cluster.after=trained"], "cannot wait for cluster.after"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(rlx, trained, arguments, message):
    assert message in rlx(*EVALUATE, *arguments, "dry_run=true", status=2)


@pytest.mark.parametrize(
    ("number", "with_remover"),
    [
        pytest.param(signal.SIGINT, False, marks=pytest.mark.matrix),
        pytest.param(signal.SIGKILL, False, marks=pytest.mark.system),
        pytest.param(signal.SIGKILL, True, marks=pytest.mark.matrix),
    ],
)
def test_a_stopped_command_leaves_no_weights_and_goes_on(rlx, child, trained, number, with_remover):
    slow = "import os, time\nfrom tests.support.rewards import vowels\n\ndef score(completion, row):\n"
    slow += "    open('scoring', 'w').close()\n    while os.path.exists('hold'):\n        time.sleep(0.05)\n"
    Path("slow.py").write_text(slow + "    return vowels(completion, row)\n")
    Path("hold").touch()
    stopped = child(*EVALUATE, "env.reward=slow.score")
    stopped.wait_until(Path("scoring").exists)
    assert weights_in("evals")
    if with_remover:  # as when Slurm kills all of a job's processes
        [remover] = [process for process in psutil.Process(stopped.pid).children() if process.name() == "sh"]
        remover.kill()
    stopped.signal(number)
    assert stopped.result().status in (-signal.SIGKILL, 128 + signal.SIGINT)
    Path("hold").unlink()
    deadline = time.monotonic() + 20
    while not with_remover and list(Path("evals").glob("*/.weights*")):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert bool(weights_in("evals")) == with_remover
    assert_scores_what_was_validated(rlx(*EVALUATE, "env.reward=slow.score"))


@pytest.mark.matrix
@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", [["policy.workers=2"], ["policy=megatron"], ["policy=automodel"]], ids=str)
def test_whole_checkpoints_of_each_backend_score_what_their_run_validated(rlx, tiny, backend):
    rlx(*training(tiny()), *backend)
    assert_scores_what_was_validated(rlx(*EVALUATE))


@pytest.mark.matrix
@pytest.mark.timeout(900)
def test_so_they_do_with_vllm(rlx, tiny):
    rlx(*training(tiny(**SIZES)), "generation=vllm", "model.lora.rank=2", "run.steps=10")
    assert checkpoints("trained") == [5, 10]
    assert_scores_what_was_validated(rlx(*EVALUATE, "generation=vllm"), steps=(5, 10))
    results = json.loads(Path("evals/step_10/results.json").read_text())["metrics"]
    assert results["val/reward"] == pytest.approx(metrics("trained")[-1]["val/reward"])
