"""Runs `python -m rlx` in this process or in a child, and reads what it left."""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import torch
from safetensors.torch import load_file

from rlx.__main__ import main

ROOT = Path(__file__).parents[2]

# Children fork from a server that has the libraries loaded, which saves each of them several seconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["rlx.policy.fsdp", "rlx.builder.build", "transformers.models.llama.modeling_llama"])


@dataclass
class Result:
    status: int
    output: str


def call_main(arguments):
    with mock.patch.object(sys, "argv", ["rlx", *map(str, arguments)]):
        try:
            main()
        except SystemExit as exit:
            return exit.code
    return 0


class Child:
    def __init__(self, arguments, log, prepare=None):
        self._log = log
        self._process = _CONTEXT.Process(
            target=_child_main, args=(arguments, log, Path.cwd(), dict(os.environ), prepare)
        )
        self._process.start()
        self.pid = self._process.pid

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self._process.is_alive() or condition(), self._log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def signal(self, number):
        if self._process.is_alive():
            os.kill(self.pid, number)

    def result(self, seconds=120):
        self._process.join(seconds)
        assert self._process.exitcode is not None
        return Result(self._process.exitcode, self._log.read_text())


def _child_main(arguments, log, directory, variables, prepare):
    os.environ.update(variables)
    os.chdir(directory)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    sys.exit(call_main(arguments))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]] if Path(path).exists() else []


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def metrics(folder):
    return read_jsonl(Path(folder, "metrics.jsonl"))


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in Path(folder, "checkpoints").glob("step_*"))


def weights(folder):
    return load_file(Path(folder, "model", "model.safetensors"))


def assert_same_run(found, expected):
    """The same weights bit for bit, the same metrics apart from timings, the same rollouts and the same ledger."""

    def untimed(folder):
        return [
            {name: value for name, value in row.items() if not name.startswith(("time/", "sync/"))}
            for row in metrics(folder)
        ]

    def records(folder):
        paths = [*Path(folder).glob("rollouts/*"), Path(folder, "ledger.jsonl")]
        return {path.name: path.read_text() for path in paths}

    assert untimed(found) == untimed(expected)
    assert records(found) == records(expected)
    torch.testing.assert_close(weights(found), weights(expected), rtol=0, atol=0)


def assert_agrees_after_real_updates(model, limit=1e-3):
    rows = [row for row in metrics("run") if row["step"]]
    assert max(row["train/logprob_error"] for row in rows) < limit
    assert sum(row["train/grad_norm"] > 0 for row in rows[:-1]) >= 3
    before, after = load_file(f"{model}/model.safetensors"), weights("run")
    moved = max(float((after[name] - before[name]).abs().max()) for name in before)
    print(f"logprob error {max(row['train/logprob_error'] for row in rows):.1e}, weights moved by {moved:.1e}")
    assert moved > 1e-3


def assert_each_task_once(folder, tasks, count):
    ended = [(entry["epoch"], entry["task_id"]) for entry in read_jsonl(Path(folder, "ledger.jsonl"))]
    assert len(set(ended)) == len(ended)
    assert [epoch for epoch, _ in ended] == [place // tasks for place in range(count)]


def named(pid, name):
    """The workers below this process whose names begin so."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            words = process.cmdline() or [""]
            is_actor = words[0].startswith("ray::")
            title = " ".join(words).removeprefix("ray::") if is_actor else words[-1]
            # An engine's actor has the name of the child that it keeps, which is the one that counts.
            if title.startswith(name) and not (is_actor and title.startswith("engine")):
                found.append(process)
    return found


def assert_gone(processes, seconds=20):
    """Zombies count as gone: not every container's first process collects them."""

    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while alive := list(filter(is_alive, processes)):
        assert time.monotonic() < deadline, alive
        time.sleep(0.05)
