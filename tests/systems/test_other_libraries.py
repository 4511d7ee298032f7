"""The manual's adapters for verifiers and OpenEnv train, as written there. `make test-setup` installs both."""

import os
import random
import re
import shlex
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support.runs import ROOT, metrics, read_jsonl

pytestmark = pytest.mark.system

PAGE = (ROOT / "docs/environments.md").read_text()


@pytest.fixture(autouse=True)
def _files_of_the_manual(_isolated):
    for code, name in re.findall(r"```python\n(# (\w+\.py).*?)```", PAGE, re.DOTALL):
        Path(name).write_text(code)


def command(library, module):
    """The manual's line that runs this module in the library's virtualenv."""
    [line] = re.findall(rf"^\.venvs/{library}/bin/python -m {module} [^&\n]*", PAGE.replace("\\\n", ""), re.MULTILINE)
    python, *arguments = shlex.split(line)
    return [ROOT / python, *arguments]


def train(arguments, **variables):
    """The episodes of one step."""
    subprocess.run([*arguments, "run.steps=1", "validation.max_prompts=1"], env=os.environ | variables, check=True)
    row = metrics("run")[-1]
    assert row["train/logprob_error"] < 1e-4 < row["train/grad_norm"]
    assert row["train/failed_episodes"] == row.get("val/failed_episodes", 0) == 0
    return read_jsonl("run/rollouts/step_1.jsonl")


def said(episode, role):
    return [message["content"] for message in episode["messages"] if message["role"] == role]


def test_a_taskset_of_verifiers_is_trained(scripted, tmp_path):
    Path("empty").mkdir()
    offline = {
        "HOME": str(tmp_path),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # for uv
        "UV_DEFAULT_INDEX": (tmp_path / "empty").as_uri(),
        "UV_FIND_LINKS": str(ROOT / ".venvs/verifiers-wheels"),
        "UV_PYTHON": sys.executable,
    }
    episodes = train([*command("verifiers", "rlx"), *scripted("doubles")], **offline)
    assert len(episodes) == 8
    for episode in episodes:
        [question], [answer] = said(episode, "user"), said(episode, "assistant")
        number = int(re.fullmatch(r"What is twice (\d+)\? Be brief\.", question)[1])
        assert episode["reward"] == (answer == f"It is {2 * number}.")
    row = metrics("run")[-1]
    assert row["train/reward/right"] == row["train/reward"]


@pytest.fixture
def digit_server():
    """Its URL. Connections wait in the socket's backlog until the server has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = [*command("openenv", "uvicorn"), "--fd", str(listener.fileno())]
        with subprocess.Popen(arguments, pass_fds=[listener.fileno()]) as server:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                listener.close()  # if the server dies, the request is then refused
                urllib.request.urlopen(f"{url}/health", timeout=120).close()
                yield url
            finally:
                server.kill()


def test_a_server_of_openenv_is_trained(scripted, digit_server):
    sizes = ["algorithm.prompts_per_step=4", "data.shuffle=false"]
    episodes = train([*command("openenv", "rlx"), *scripted("guess"), f"env.url={digit_server}", *sizes])
    assert len(episodes) == 16
    for place, episode in enumerate(episodes):
        digit, guesses = random.Random(place // 4).choice("123456789"), said(episode, "assistant")
        assert episode["reward"] == (guesses[-1] == digit)
        assert episode["reward"] or len(guesses) == 3
        hints = ["Higher." if guess < digit else "Lower." for guess in guesses[:-1]]
        assert said(episode, "user") == ["Pick a number from 1 to 9. Be brief.", *hints]
