"""Kills engines, training ranks and drivers at seeded random moments, and checks that every run ends as it should.

scripts/offline .venv/bin/python -m scripts.chaos --runs 10 --kills 3
"""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tests.support.models import save_model
from tests.support.runs import ROOT, assert_each_task_once, assert_gone, metrics, named, read_jsonl, write_jsonl

STEPS, PROMPTS, TASKS = 24, 3, 10
HANG_SECONDS = 240
VICTIMS = ("engine", "training rank", "driver")
SETTINGS = (
    *("data.train=train.jsonl", "data.validation=train.jsonl", "run.validate_every=8", "run.dir=run"),
    *("env=function", "env.reward=tests.support.rewards.slow_vowels", "generation.max_new_tokens=12"),
    *(f"run.steps={STEPS}", f"algorithm.prompts_per_step={PROMPTS}", "algorithm.group_size=4", "checkpoint.every=2"),
    *("policy.workers=2", "generation.replicas=2", "cluster.gpus_per_node=0", "cluster.max_restarts=100"),
)


class Trial:
    """A trial is one run, over as many starts as it takes."""

    def __init__(self, folder: Path, arguments: list[str]) -> None:
        self._folder = folder
        self._arguments = arguments
        self._seen: set[psutil.Process] = set()
        self.starts = 0
        write_jsonl(folder / "train.jsonl", [{"prompt": f"say {n}"} for n in range(TASKS)])
        self._start()

    def kill(self, victim: str, step: int, delay: float, choice: float) -> None:
        """At step 0 it strikes while the run starts, which may end it. Later, only a dead driver needs a restart."""
        self._wait(lambda: len(metrics(self._folder / "run")) >= step and bool(self._named(victim)))
        time.sleep(delay)
        self._wait(lambda: bool(self._named(victim)))
        targets = self._named(victim)
        targets[int(choice * len(targets))].kill()
        self._may_fail |= victim == "driver" or self._starting()
        if victim == "driver":
            self._process.wait()

    def finish(self) -> None:
        self._wait(lambda: self._process.poll() == 0)
        assert_gone(self._seen)
        run = self._folder / "run"
        assert [row["step"] for row in metrics(run)] == list(range(STEPS + 1)), "a step is missing or repeated"
        assert_each_task_once(run, TASKS, STEPS * PROMPTS)
        assert (run / "model/model.safetensors").exists() and not list(run.rglob("*.unfinished"))

    def close(self) -> None:
        self._process.kill()

    def _start(self) -> None:
        assert_gone(self._seen)
        with (self._folder / "log").open("a") as log:
            command = [sys.executable, "-m", "rlx", *self._arguments]
            environment = os.environ | {"PYTHONPATH": f"{ROOT}/src:{ROOT}"}
            self._process = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=log, stderr=log)
        self.starts += 1
        self._may_fail = False

    def _starting(self) -> bool:
        """Whether the latest start, or return to a checkpoint, has yet to record a step."""
        launches = read_jsonl(self._folder / "run/launches.jsonl")
        return not launches or len(metrics(self._folder / "run")) <= launches[-1]["step"] + 1

    def _named(self, victim: str) -> list[psutil.Process]:
        try:
            driver = psutil.Process(self._process.pid)
            self._seen.update(driver.children(recursive=True))
            return [driver] if victim == "driver" else named(driver.pid, victim)
        except psutil.NoSuchProcess:
            return []

    def _wait(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            self._named("driver")
            if status := self._process.poll():
                assert self._may_fail, f"the run ended with status {status}"
                self._start()
            assert status != 0 or condition(), "the run finished before its last kill"
            assert time.monotonic() < deadline, "the run hangs"
            time.sleep(0.05)


def run_trial(seed: int, kills: int, model: str, folder: Path) -> str:
    rng = random.Random(seed)
    algorithm = "grpo" if seed % 3 == 2 else "async_grpo"
    cluster = "ray" if seed % 2 else "local"
    choices = [f"algorithm={algorithm}", f"cluster={cluster}"]
    trial = Trial(folder, [f"model.name={model}", *choices, *SETTINGS])
    struck = []
    try:
        steps = sorted(rng.sample(range(0, STEPS - 6, 2), kills))
        for step, victim in zip(steps, rng.sample(VICTIMS * math.ceil(kills / len(VICTIMS)), kills), strict=True):
            trial.kill(victim, step, delay=rng.random() * (0.3 if step else 6), choice=rng.random())
            struck.append(f"{victim} at step {step}")
        trial.finish()
    except AssertionError as error:
        raise AssertionError(f"seed {seed}, after {struck}: {error}\n{(folder / 'log').read_text()}") from None
    finally:
        trial.close()
    return f"seed {seed} ({' '.join(choices)}): killed {', '.join(struck)}; finished in {trial.starts} starts"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--kills", type=int, default=3, choices=range(1, 10), help="in each run")
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch, "model"))
        for seed in range(options.seed, options.seed + options.runs):
            Path(scratch, str(seed)).mkdir()
            print(run_trial(seed, options.kills, model, Path(scratch, str(seed))), flush=True)


if __name__ == "__main__":
    main()
