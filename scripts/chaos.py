"""Kills and freezes the processes of runs at seeded random moments, and checks that every run ends as it should.

scripts/offline .venv/bin/python -m scripts.chaos --runs 20 --faults 10

The seed chooses the kind of run: local, on a Ray that rlx starts, or on two nodes of Ray, with or without NeMo Gym.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.chat_models import save_chat_model
from tests.support.ray_nodes import RayNodes
from tests.support.runs import ROOT, assert_each_task_once, assert_gone, metrics, named, read_jsonl, write_jsonl

PROMPTS, TASKS = 3, 10
STALL_SECONDS = 20
HANG_SECONDS = 300
OUTAGE_SECONDS = 25  # after which a node whose raylet was struck is replaced
SETTINGS = (
    *("data.train=train.jsonl", "data.validation=train.jsonl", "run.validate_every=8", "validation.max_prompts=2"),
    *("run.dir=run", "run.steps=1000000", "run.callbacks=[tests.support.faults.is_told_to_finish]"),
    *(f"algorithm.prompts_per_step={PROMPTS}", "algorithm.group_size=4", "checkpoint.every=2", "optim.lr=1e-4"),
    *("policy.workers=2", "generation.replicas=2", "cluster.gpus_per_node=0", "cluster.max_restarts=100"),
    *(f"cluster.stall_timeout={STALL_SECONDS}", "generation.max_new_tokens=12"),
)
WITH_FUNCTION = ("env=function", "env.reward=tests.support.rewards.slow_vowels")
WITH_GYM = ("+recipe=grpo_gym", "generation._target_=tests.support.scripted.ScriptedEngine", "generation.script=gym")
RECOVERED = ("engine", "training rank", "rollout worker")  # a fault of any other may end the run, which is then resumed


@dataclass(frozen=True)
class Kind:
    """This is a kind of run, with what can be struck in it."""

    name: str
    arguments: Sequence[str]
    victims: Sequence[str]
    nodes: int = 0  # of a Ray that the run joins


KINDS = (
    Kind("two nodes", WITH_FUNCTION, (*RECOVERED, "rollout worker", "raylet", "raylet", "driver"), nodes=2),
    Kind(
        "own Ray", (*WITH_FUNCTION, "rollout.workers=2"), (*RECOVERED, "rollout worker", "engine", "raylet", "driver")
    ),
    Kind("two nodes with Gym", WITH_GYM, (*RECOVERED, "rollout worker", "Gym server", "Gym server", "raylet"), nodes=2),
    Kind("local", WITH_FUNCTION, ("engine", "engine", "training rank", "driver")),
)


class Trial:
    """A trial is one run, over as many starts as it takes."""

    def __init__(self, folder: Path, arguments: list[str], nodes: RayNodes | None) -> None:
        self._folder = folder
        self._arguments = arguments
        self._nodes = nodes
        self._seen: set[psutil.Process] = set()
        self._outage: tuple[int, float] | None = None  # a node that was struck, and when it is replaced
        self._may_end = False
        self.starts = 0
        self._start()

    def strike(self, victim: str, *, freeze: bool, delay: float, choice: float) -> None:
        until = time.monotonic() + delay
        self._wait(lambda: time.monotonic() > until)
        self._wait(lambda: self._strike(victim, freeze, choice))

    def recover(self) -> None:
        """Return once whatever was struck has gone, and the run has taken two more steps."""
        self._wait(lambda: not self._outage and not any(map(_is_frozen, self._seen)))
        reached = len(metrics(self._folder / "run"))
        self._wait(lambda: len(metrics(self._folder / "run")) >= reached + 2)
        self._may_end = False

    def finish(self) -> None:
        self.recover()
        (self._folder / "finish").touch()
        self._wait(lambda: self._process.poll() == 0)
        assert_gone(self._seen)
        run = self._folder / "run"
        steps = [row["step"] for row in metrics(run)]
        assert steps == list(range(len(steps))), "a step is missing or repeated"
        assert_each_task_once(run, TASKS, steps[-1] * PROMPTS)
        assert not any(entry.get("failures") for entry in read_jsonl(run / "ledger.jsonl")), "an episode was lost"
        assert (run / "model/model.safetensors").exists() and not list(run.rglob("*.unfinished"))

    def close(self) -> None:
        for process in [self._process, *self._seen]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _strike(self, victim: str, freeze: bool, choice: float) -> bool:
        targets = [process for process in self._named(victim) if not _is_frozen(process)]
        if not targets or self._process.poll() is not None or (victim == "raylet" and self._outage):
            return False
        target = targets[int(choice * len(targets))]
        if victim == "raylet" and self._nodes:
            index = next(index for index in range(2) if self._nodes.raylet(index) == target)
            self._outage = index, time.monotonic() + OUTAGE_SECONDS
        try:
            target.suspend() if freeze else target.kill()
        except psutil.NoSuchProcess:
            return False
        self._may_end |= victim not in RECOVERED
        if victim == "driver":
            self._process.wait()
        return True

    def _start(self) -> None:
        self._replace_node()
        assert_gone(self._seen, seconds=40)
        command = [sys.executable, "-m", "rlx", *self._arguments]
        environment = os.environ | {"PYTHONPATH": f"{ROOT}/src:{ROOT}"}
        if self._nodes:
            command, environment = [*self._nodes.network.inside(0), *command], environment | self._nodes.variables
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=log, stderr=log)
        self.starts += 1
        self._may_end = False

    def _replace_node(self) -> None:
        if self._outage and self._nodes:
            (index, _), self._outage = self._outage, None
            self._nodes.stop(*([index] if index else [0, 1]))  # without its head, the whole cluster starts anew
            self._nodes.start_missing()

    def _named(self, victim: str) -> list[psutil.Process]:
        """Also note all of the run's processes, which must be gone at its end."""
        roots = [self._process.pid, *(self._nodes.pids() if self._nodes else [])]
        try:
            driver = psutil.Process(self._process.pid)
            children = driver.children(recursive=True)
            self._seen.update(children)
            for actor in (actor for root in roots[1:] for actor in named(root, (*RECOVERED, "node"))):
                self._seen.update([actor, *actor.children(recursive=True)])
            if victim == "driver":
                return [driver]
            if victim == "Gym server":
                return [child for child in children if child.cmdline()[-1:] and _is_gym_server(child)]
            if victim == "raylet" and self._nodes:
                return list(filter(None, map(self._nodes.raylet, range(2))))
            if victim == "raylet":
                return [child for child in children if child.name() == "raylet"]
            return [process for root in roots for process in named(root, victim)]
        except psutil.Error:
            return []

    def _wait(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            self._named("driver")
            if status := self._process.poll():
                assert self._may_end, f"the run ended with status {status}"
                self._start()
                deadline = time.monotonic() + HANG_SECONDS
            elif self._outage and self._outage[0] and time.monotonic() > self._outage[1]:
                self._replace_node()
            assert status != 0 or condition(), "the run finished before its last fault"
            assert time.monotonic() < deadline, "the run hangs"
            time.sleep(0.25)


def _is_frozen(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() == psutil.STATUS_STOPPED
    return False


def _is_gym_server(process: psutil.Process) -> bool:
    return "NEMO_GYM_CONFIG_PATH" in process.environ() and not any("guardian" in word for word in process.cmdline())


def run_trial(seed: int, faults: int, model: str, folder: Path) -> tuple[str, list[str]]:
    """Return a line that describes the trial, and its faults."""
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    algorithm = "grpo" if seed % 3 == 2 else "async_grpo"
    arguments = [*kind.arguments, f"model.name={model}", f"algorithm={algorithm}", *SETTINGS]
    rows = [{"prompt": f"say {n}"} for n in range(TASKS)]
    if "Gym server" in kind.victims:
        from rlx.examples import gym

        rows = list(gym.tasks("train"))[:TASKS]
        arguments.append("generation.max_new_tokens=200")
    write_jsonl(folder / "train.jsonl", rows)
    struck: list[str] = []
    with contextlib.ExitStack() as stack:
        nodes = None
        if kind.nodes:
            # Ray's own default takes over a minute to give up a frozen raylet.
            checks = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}
            nodes = stack.enter_context(RayNodes(kind.nodes, checks | {"PYTHONPATH": f"{ROOT}/src:{ROOT}"}))
            arguments += ["cluster=ray", f"cluster.address={nodes.address}", f"cluster.nodes={kind.nodes}"]
        trial = stack.enter_context(contextlib.closing(Trial(folder, arguments, nodes)))
        try:
            for victim in rng.sample([*kind.victims] * -(-faults // len(kind.victims)), faults):
                freeze = victim != "driver" and rng.random() < 0.4
                is_early = rng.random() < 0.3  # while the run starts, or recovers from the last fault
                if not is_early:
                    trial.recover()
                trial.strike(victim, freeze=freeze, delay=rng.random() * (15 if is_early else 1), choice=rng.random())
                struck.append(f"{'froze' if freeze else 'killed'} {victim}")
                with (folder / "log").open("a") as log:
                    print(f"[chaos] {struck[-1]}", file=log)
            trial.finish()
        except AssertionError as error:
            log_lines = [line for line in (folder / "log").read_text().splitlines() if not line.startswith("step ")]
            raise AssertionError("\n".join([f"seed {seed}, after {struck}: {error}", *log_lines[-60:]])) from None
    return f"seed {seed} ({kind.name}, {algorithm}): {', '.join(struck)}; finished in {trial.starts} starts", struck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--faults", type=int, default=10, help="in each run")
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--folder", type=Path, help="where to keep the runs and their logs")
    options = parser.parse_args()
    counts = Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        model = save_chat_model(Path(scratch, "model"))
        for seed in range(options.seed, options.seed + options.runs):
            (folder := Path(options.folder or scratch, str(seed)).absolute()).mkdir(parents=True)
            line, struck = run_trial(seed, options.faults, model, folder)
            counts.update(struck)
            print(line, flush=True)
    print(f"{counts.total()} faults: {', '.join(f'{fault} {count}' for fault, count in sorted(counts.items()))}")


if __name__ == "__main__":
    main()
