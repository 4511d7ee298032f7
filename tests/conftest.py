import functools
import itertools
import logging
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and tests run side by side

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

import rlx as package
from rlx import runner
from rlx.config.secrets import Secrets
from rlx.export import main as export_main
from tests.support.chat_models import save_chat_model
from tests.support.hub import COMMIT
from tests.support.models import save_model
from tests.support.runs import ROOT, Child, Result, call_main, write_jsonl

# Children run the same copy of rlx as the tests do, with the same libraries.
_PATHS = [str(Path(package.__file__).parents[1]), str(ROOT), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    assert request.param == "cpu" or torch.cuda.is_available(), "make test-gpu needs a CUDA device"
    return request.param


@pytest.fixture
def on_device(device):
    """The argument that puts a run there."""
    return f"cluster.gpus_per_node={int(device == 'cuda')}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model of this family."""

    @functools.cache
    def folder(family="llama", **overrides):
        return save_model(tmp_path_factory.mktemp(family), family, **overrides)

    return folder


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """The folder of a tiny model that can spell any text, with a chat template that knows no tools."""
    return save_chat_model(tmp_path_factory.mktemp("chatty"))


@pytest.fixture
def scripted(chatty):
    """The arguments of a run into ./run in which that model says what a script in tests.support.scripts tells it."""

    def arguments(script):
        engine = ["generation._target_=tests.support.scripted.ScriptedEngine", f"generation.script={script}"]
        sizes = ["algorithm.prompts_per_step=2", "algorithm.group_size=4", "generation.max_new_tokens=400"]
        return [f"model.name={chatty}", *engine, *sizes, "optim.lr=1e-3", "run.steps=2", "run.dir=run"]

    return arguments


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of org/tiny in a cache of the hub that only this process knows of. No process may ask the hub."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    (repository := tmp_path / "cache/models--org--tiny").joinpath("refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


@pytest.fixture
def export(monkeypatch, capsys):
    """`python -m rlx.export ARGUMENTS`. Gives the weights that it wrote, or else its status and its message."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["export", *arguments])
        try:
            export_main()
        except SystemExit as exit:
            return exit.code, capsys.readouterr().err
        return load_file(next(Path(arguments[arguments.index("--to") + 1]).glob("*.safetensors")))

    return run


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "_startup_objects_frozen", nullcontext)  # it would take a tenth of a tiny run's time
    Secrets().activate()  # forgets those of an earlier test's config
    logger = logging.getLogger("rlx")
    logger.handlers, logger.propagate = [], True  # undoes an earlier test's call of main


@pytest.fixture
def rlx(capsys):
    """`python -m rlx ARGUMENTS`, in this process."""

    def run(*arguments, status=0):
        capsys.readouterr()
        result = Result(call_main(arguments), "".join(capsys.readouterr()))
        assert result.status == status, result.output
        return result.output

    return run


@pytest.fixture
def child(tmp_path):
    """The same in a child process, which the test can signal."""
    children, numbers = [], itertools.count()

    def start(*arguments, prepare=None):
        children.append(Child(arguments, tmp_path / f"child-{next(numbers)}.log", prepare))
        return children[-1]

    yield start
    for started in children:
        started.signal(signal.SIGKILL)


@pytest.fixture
def small(tiny):
    """The arguments of a small run into ./run. Later arguments replace these."""
    write_jsonl("train.jsonl", [{"prompt": f"what is {n} + {n * n}?", "n": n} for n in range(10)])
    write_jsonl("val.jsonl", [{"prompt": f"say {n}", "n": 2 * n} for n in range(3)])
    return [
        *(f"model.name={tiny()}", "data.train=train.jsonl", "env=function", "env.reward=tests.support.rewards.vowels"),
        *("algorithm.prompts_per_step=3", "algorithm.group_size=4", "generation.max_new_tokens=8", "optim.lr=1e-3"),
        *("run.steps=3", "run.dir=run", "cluster.gpus_per_node=0"),
    ]
