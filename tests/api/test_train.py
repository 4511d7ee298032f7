import asyncio
import gc
import logging
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import torch
from hydra import initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

import rlx as package
from tests.support import rewards
from tests.support.runs import assert_same_run, checkpoints, metrics, read_jsonl

pytestmark = pytest.mark.system  # nearly all of these are whole runs

ROWS = [{"prompt": f"what is {n} + {n * n}?", "n": n} for n in range(10)]
SIZES = {
    "algorithm": {"prompts_per_step": 3, "group_size": 4},
    "generation.max_new_tokens": 8,
    "optim.lr": 1e-3,
    "run.steps": 3,
    "cluster.gpus_per_node": 0,
}


@pytest.fixture
def train(tiny):
    model = tiny()

    def call(overrides=None, **objects):
        objects = {"model": model, "data": ROWS, "reward": lambda text, row: rewards.vowels(text, row)} | objects
        return package.train(overrides=SIZES | {"run.dir": "api"} | (overrides or {}), **objects)

    return call


def interrupt_at(last):
    def callback(step, metrics):
        if step == last and not Path("interrupted").exists():
            Path("interrupted").touch()
            os.kill(os.getpid(), signal.SIGINT)

    return callback


def test_an_interrupted_call_and_its_repetition_give_the_run_of_the_command_line(rlx, small, train):
    rlx(*small)
    seen = []
    callbacks = [lambda step, metrics: seen.append(step), interrupt_at(2)]
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=callbacks)
    assert checkpoints("api") == [2]

    result = train(callbacks=callbacks)  # `seen` has grown, which is no change of the settings

    assert seen == [1, 2, 3]
    assert (result.dir, result.model, result.finished) == (Path("api").absolute(), Path("api/model").absolute(), True)
    assert result.metrics == metrics("api")
    for path in [*Path("run").glob("rollouts/*"), *Path("api").glob("rollouts/*")]:  # only the rows' origins differ
        path.write_text(str([{**line, "origin": ""} for line in read_jsonl(path)]))
    assert_same_run("api", "run")


def test_the_process_is_left_as_it_was_even_inside_a_hydra_program_and_an_event_loop(
    train, tmp_path, device, monkeypatch
):
    def snapshot():
        logger = logging.getLogger("rlx")
        # The libraries keep workspaces of some megabytes.
        gpu = (torch.cuda.get_rng_state().tolist(), torch.cuda.memory_allocated() >> 28) if device == "cuda" else ()
        return {
            "variables": dict(os.environ),
            "path": list(sys.path),
            "streams": (sys.stdout, sys.stderr, sys.excepthook, list(sys.argv), Path.cwd()),
            "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
            "logging": (list(logger.handlers), logger.propagate, logger.level, list(logging.root.handlers)),
            "files": resource.getrlimit(resource.RLIMIT_NOFILE),
            "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            "torch": (torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()),
            "gpu": gpu,
            "loop": asyncio.get_running_loop(),
            "hydra": (GlobalHydra.instance().hydra, ConfigStore.instance().list("")),
            "resolver": OmegaConf.create({"sum": "${add:1,2}"}).sum,
        }

    async def program():
        before = snapshot()
        train({"run.steps": 1, "cluster.gpus_per_node": int(device == "cuda")})
        with pytest.raises(package.UserError):
            train({"optim.lrr": 1})
        assert snapshot() == before
        await asyncio.sleep(0)

    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        OmegaConf.register_new_resolver("add", lambda *_: "mine", replace=True)
        asyncio.run(program())


def test_a_resume_sees_a_changed_closure_and_changed_code(train):
    def scaled(weight):
        return lambda completion, row: weight * len(completion)

    train({"run.steps": 1}, reward=scaled(1))
    with pytest.raises(package.UserError, match=r"rlx.given.reward, its variable weight: 1 -> 2"):
        train(reward=scaled(2))
    with pytest.raises(package.UserError, match=r"rlx.given.reward, its code"):
        train(reward=lambda completion, row: -len(completion))
    with pytest.raises(package.UserError, match=r"data.train: 10 rows"):
        train(reward=scaled(1), data=ROWS[1:])
    assert not train({"dry_run": True}, reward=scaled(1)).finished


def test_the_command_line_says_where_a_stored_object_came_from(rlx, train):
    train({"run.steps": 1})
    assert "was passed to rlx.train" in rlx("+recipe=api/config.yaml", status=2)


def test_a_mistake_raises_the_message_of_the_command_line(rlx, small, train):
    with pytest.raises(package.UserError) as raised:
        train({"optim.lrr": 1e-3})
    assert rlx(*small, "optim.lrr=1e-3", status=2) == f"error: {raised.value}\n"


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, "save_pretrained"),
        ({"data": iter(ROWS)}, "must be a list of rows"),
        ({"data": {"prompt": ["a"]}}, "must be a list of rows"),
        ({"data": []}, "has no rows"),
        ({"data": [{"prompt": "a"}, {"n": 1}]}, "data.train, row 2"),
        ({"reward": lambda completion: 1}, r"It must take \(completion, row\)"),
        ({"reward": []}, "reward is empty"),
        ({"reward": 3}, "env.reward"),
        ({"reward": {"my reward": print}}, "A name has only"),
        ({"callbacks": [object()]}, "takes a function, such as"),
        ({"env": print}, "must be an rlx.Env"),
        ({"callbacks": [lambda step: None]}, r"is called with \(step, metrics\)"),
        ({"overrides": {"model.name": "other"}}, "given twice"),
        ({"overrides": {"optim.lr": object()}}, "Pass numbers"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_written(train, objects, message):
    with pytest.raises(package.UserError, match=message):
        train(**objects)
    assert not Path("api").exists()


def test_a_call_from_another_thread_or_from_a_callback_is_refused(train):
    errors = []

    def call():
        with pytest.raises(package.UserError, match="main thread") as raised:
            train()
        errors.append(raised.value)

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    assert errors
    with pytest.raises(package.UserError, match="cannot start another"):
        train(callbacks=lambda step, metrics: train({"run.dir": "inner"}))
    assert checkpoints("api") == [1]


@pytest.mark.parametrize(
    "make",
    [
        tuple,
        pandas.DataFrame,
        lambda rows: datasets.Dataset.from_list(rows).with_format("torch"),
        lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    ],
)
def test_each_container_gives_the_same_rows(train, make):
    class Noting(package.Env):
        def check(self, task):
            rows.append(task.row)

        async def play(self, task, chat):
            return 0.0

    rows = []
    train({"dry_run": True}, data=make(ROWS), env=Noting(), reward=None)
    assert rows == ROWS


def test_an_evaluation_uses_the_very_objects_that_it_was_given(tiny):
    class Echo(package.Env):
        played = 0

        async def play(self, task, chat):
            self.played += 1
            await chat.complete(task.messages)
            return 100.0

    def parity(completion, row):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as math-verify does, which only the main thread may
        lock.acquire(blocking=False)  # which no pickle can carry
        asyncio.run(asyncio.sleep(0))
        return row.pop("n") % 2

    async def half(completions, n, **_):
        return [0.5 for _ in n]

    env, lock = Echo(), threading.Lock()
    result = package.evaluate(None, SIZES, model=tiny(), data=ROWS, env=env, reward=[parity, half], loss=print)

    assert (env.played, lock.locked(), result.model) == (10, True, Path(tiny()))
    figures = result.metrics[-1]
    assert (figures["val/reward"], figures["val/reward/parity"], figures["val/reward/env"]) == (1.0, 0.5, 100.0)
    assert "<iframe" in result._repr_html_()


def test_a_stuck_reward_is_ended_although_it_catches_everything(train):
    def stuck(completion, row):
        try:
            time.sleep(60)
        except BaseException:
            return 0.0

    overrides = {"rollout": {"timeout": 0.02, "retries": 0}, "algorithm": {"prompts_per_step": 1, "group_size": 2}}
    with pytest.raises(package.RunError, match=r"was stuck for rollout.timeout"):
        train(overrides, reward=stuck)


SCRIPT = """
import sys, rlx

def main():
    vowels = "aeiou"
    for name, workers in (("one", 1), ("two", 2)):
        rlx.train(
            overrides={**SIZES, "run.dir": name, "policy.workers": workers, "run.steps": STEPS},
            model=MODEL, data=ROWS, reward=lambda text, row: sum(letter in vowels for letter in text),
        )

main()  # no guard on __name__, since no process imports this script again
"""


@pytest.mark.matrix
def test_a_script_trains_on_one_rank_and_on_two_and_may_be_edited_to_go_on(tiny):
    for steps in (1, 2):
        Path("script.py").write_text(f"MODEL, ROWS, SIZES, STEPS = {(str(tiny()), ROWS, SIZES, steps)}\n{SCRIPT}")
        subprocess.run([sys.executable, "script.py"], check=True, timeout=300)
    one, two = (metrics(name) for name in ("one", "two"))
    assert [row["step"] for row in two] == [1, 2]
    assert two[0]["train/grad_norm"] == pytest.approx(one[0]["train/grad_norm"], rel=1e-4)
    assert two[0]["train/grad_norm"] > 0


@pytest.mark.matrix
def test_an_evaluation_of_each_checkpoint_has_a_row_for_each(train):
    train({"run.steps": 2, "checkpoint.every": 1})
    result = package.evaluate(None, SIZES, model="api/checkpoints/*", data=ROWS[:2], reward=lambda text, row: row["n"])
    assert [(row["step"], row["val/reward"]) for row in result.metrics] == [(1, 0.5), (2, 0.5)]
    assert result.finished


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loss_and_an_advantage_may_be_closures_whose_variables_a_callback_changes(train, ranks):
    def loss(inputs):
        return -settings["scale"] * inputs.advantages * inputs.logprobs, {"scale": settings["scale"]}

    settings = {"scale": 1.0}
    result = train(
        {"policy.workers": ranks, "run.steps": 2},
        loss=loss,
        advantage=lambda group: [1.0] * len(group.rewards),
        callbacks=lambda step, metrics: settings.update(scale=0.0),
    )
    assert [(row["train/loss/scale"], row["train/grad_norm"] > 0) for row in result.metrics] == [(1, True), (0, False)]


@pytest.mark.parametrize(
    "key",
    [
        "algorithm.loss",
        *(pytest.param(key, marks=pytest.mark.matrix) for key in ("algorithm.advantage", "optim._target_")),
    ],
)
def test_the_code_of_each_plug_in_counts_in_a_resume(rlx, small, key, monkeypatch, tmp_path):
    code = {
        "algorithm.loss": "def f(inputs): return -2 * inputs.advantages * inputs.logprobs",
        "algorithm.advantage": "def f(group): return [2 * reward for reward in group.rewards]",
        "optim._target_": "import torch\nclass f(torch.optim.SGD): two = 2 * 1",
    }[key]
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "idea", raising=False)
    Path("idea.py").write_text(code)
    rlx(*small, f"{key}=idea.f", "run.steps=1")
    Path("idea.py").write_text(code.replace("2 *", "-3 *"))
    assert "plug-in code" in rlx(*small, f"{key}=idea.f", status=2)


def test_an_environment_and_an_async_lock_serve_a_second_run_as_they_did_the_first(train):
    class Levels(package.Env):
        async def start(self, run):
            self.level = getattr(self, "level", 0)

        async def play(self, task, chat):
            async with lock:  # which is bound to the loop in which it first has to wait
                await chat.complete(task.messages, max_new_tokens=1)
            return self.level

        def on_step(self, step, groups):
            self.level += 1

        def state_dict(self):
            return {"level": self.level}

        def load_state_dict(self, state):
            self.level = state["level"]

    env, lock = Levels(), asyncio.Lock()
    for name in ("first", "second"):
        rows = train({"run.dir": name, "run.steps": 2, "rollout.retries": 0}, env=env, reward=None).metrics
        assert [(row["train/reward"], row["train/failed_episodes"]) for row in rows] == [(0, 0), (1, 0)]
    assert train({"run.dir": "first", "rollout.retries": 0}, env=env, reward=None).metrics[-1]["train/reward"] == 2


def test_a_second_interrupt_ends_the_call_at_once_and_frees_the_model(train):
    def impatient(step, metrics):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    def parameters():
        gc.collect()
        return sum(type(each) is torch.nn.Parameter for each in gc.get_objects())

    before = parameters(), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt) as kept:
        train(callbacks=impatient)
    assert kept.value
    assert (parameters(), signal.getsignal(signal.SIGINT)) == before
    assert train({"run.dir": "next", "run.steps": 1}).finished
