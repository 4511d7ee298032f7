"""Hydra builds what a `_target_` names, and the values reach it as they are."""

import asyncio
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from rlx.config.build import build, build_from_keys, call_target, factory, locate
from rlx.config.engines import GenerationConfig
from rlx.config.fields import Component
from rlx.config.policies import PolicyConfig
from rlx.errors import RunError, UserError
from tests.support.configs import write
from tests.support.runs import metrics, read_jsonl

PARTS = """
import json
from dataclasses import dataclass

import rlx
from rlx.errors import RunError

LIMIT = 3

@dataclass
class Box:
    content: object

def keywords(*config, **keys):
    return keys

async def train(run, pace=1):
    return run * pace

def refuse(*_):
    raise RunError("as it is")

class Game(rlx.Env):
    def __init__(self, prize):
        self.prize = prize

    @classmethod
    def make(cls, half):
        return cls(2 * half)

    async def play(self, task, chat):
        await chat.complete(task.messages)
        return self.prize

class Lines:
    def __init__(self, config, *, run, file):
        self.file = (run.folder / file).open("a")

    def log(self, metrics):
        print(json.dumps(metrics), file=self.file)

    def close(self, failed):
        self.file.close()
"""


@pytest.fixture(autouse=True)
def parts(monkeypatch):
    write("parts.py", PARTS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("parts", "kit")]:
        del sys.modules[name]


def test_a_classmethod_makes_the_environment_and_loggers_of_the_users_get_every_row(rlx, small):
    write("conf/logger/mine.yaml", "_target_: parts.Lines\nfile: first.jsonl")
    rlx(
        *(argument for argument in small if not argument.startswith("env")),
        *("env._target_=parts.Game.make", "env.half=3", "run.steps=1", "logger=[mine]"),
        *("+logger.other._target_=parts.Lines", "+logger.other.file=second.jsonl"),
    )
    assert metrics("run")[-1]["train/reward"] == 6
    assert read_jsonl("run/first.jsonl") == read_jsonl("run/second.jsonl") == metrics("run")


def test_a_dry_run_checks_a_logger_of_the_users(rlx):
    arguments = ["+recipe=quickstart", "dry_run=true", "+logger.mine._target_=parts.Lines", "logger.mine.fille=a"]
    assert "Did you mean file?" in rlx(*arguments, status=2)


@pytest.mark.parametrize("text", ["${run.name}", r"\${x}", r"a\\${b} \boxed{c}", "${", "${oc.env:HOME}"])
def test_text_is_not_interpolated_again(text):
    box = {"_target_": "parts.Box", "content": [text]}
    built = build_from_keys(Component("parts.keywords", {"plain": {"text": text}, "boxes": [box, text]}))
    assert (built["plain"], built["boxes"][0].content, built["boxes"][1]) == ({"text": text}, [text], text)


def test_what_the_caller_provides_arrives_as_the_same_object():
    config = PolicyConfig()
    assert build(Component("parts.keywords"), policy=config)["policy"] is config
    assert asyncio.run(call_target(Component("parts.train", {"pace": 3}), run=2)) == 6


@pytest.mark.parametrize("component", [("parts.refuse", {}), ("parts.keywords", {"a": {"_target_": "parts.refuse"}})])
def test_an_error_of_rlxs_arrives_as_it_is(component):
    with pytest.raises(RunError, match=r"^as it is$") as raised:
        build(Component(*component))
    assert type(raised.value) is RunError


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("parts.Game.mak", "parts.Game has no function or class mak. Did you mean make?"),
        ("parts.Gme.make", "parts has no function or class Gme. Did you mean Game?"),
        ("parts.LIMIT", "parts has no function or class LIMIT"),
        ("prts.Game", "no module prts in .* Did you mean parts?"),
        ("kit.needy.f", r"importing kit.needy raised ModuleNotFoundError: .*absent.*needy.py, line 1"),
        ("kit.broken.f", r"importing kit.broken raised AttributeError: .*broken.py, line 2"),
    ],
)
def test_a_wrong_path_is_explained_once(path, message, caplog):
    write("kit/needy.py", "import absent")
    write("kit/broken.py", "import os\nos.f")
    with pytest.raises(UserError, match=message):
        locate(path, "key")
    assert not caplog.records


def test_a_module_that_its_package_hides_behind_a_class_is_found():
    write("kit/__init__.py", "from .Board import Board")
    write("kit/Board.py", "class Board:\n    size = 4")
    assert build_from_keys(Component("kit.Board.Board")).size == 4


def test_an_engines_factory_needs_no_hydra_and_a_backends_imports_nothing_here():
    write("bare.py", "class Engine:\n    def __init__(self, config, model, colour): print(model, colour)")
    engine = factory(GenerationConfig("bare.Engine", {"colour": "red"}, python=sys.executable))
    Path("factory.pickle").write_bytes(pickle.dumps(engine))
    code = "import pickle, sys; sys.modules['hydra'] = None; pickle.load(open('factory.pickle', 'rb'))(model='m')"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "m red\n"

    backend = pickle.loads(pickle.dumps(factory(PolicyConfig("parts.keywords"), seed=1)))
    assert "parts" not in sys.modules
    assert backend(model="m") == {"seed": 1, "model": "m"}
