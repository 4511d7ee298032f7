"""The real bubblewrap. Each cap is tried with a bounded amount of work."""

import asyncio
import json
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from rlx.config.envs import SandboxConfig
from rlx.sandbox.base import SandboxLostError
from rlx.sandbox.commands import server_command
from rlx.sandbox.pool import Sandboxes
from tests.support.runs import ROOT, assert_gone, metrics, read_jsonl

pytestmark = pytest.mark.system


def run(*cells, **settings):
    async def main():
        async with Sandboxes(SandboxConfig(**settings)).open() as sandbox:
            return [str(await sandbox.python(cell)) for cell in cells]

    return asyncio.run(main())


@pytest.mark.parametrize("backend", ["bubblewrap", "none"])
def test_state_lasts_for_one_episode_and_nothing_is_left(backend):
    start = "import os, subprocess; x = 41; open('f', 'w').close(); subprocess.Popen(['sleep', '4242']); os.getcwd()"
    folder, kept, error, after = run(start, "print(x + 1); os.listdir()", "1 / 0", "x", backend=backend)
    assert (kept, after) == ("42\n['f']", "41")
    assert error.endswith("ZeroDivisionError: division by zero\n[Exit status 1.]")
    assert run("import os; os.listdir(), 'x' in dir()", backend=backend) == ["([], False)"]
    assert not Path(folder.strip("'")).exists()
    assert_gone(
        [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", "4242"]]
    )


def test_it_has_no_network_and_none_of_the_users_files_or_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hidden-value")
    (tmp_path / "mine").touch()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        network, files, variables, writing, rights = run(
            f"import os, socket, sys; socket.create_connection({listener.getsockname()}, 1)",
            f"[os.path.exists(path) for path in {[str(tmp_path / 'mine'), str(ROOT / 'pyproject.toml')]}]",
            "dict(os.environ)",
            "[os.access(path, os.W_OK) for path in ('/', '/usr', '/dev', sys.prefix + '/lib')]",
            "[line.split()[1] for line in open('/proc/self/status') if line.startswith('CapEff')]",
        )
    assert "ConnectionRefusedError" in network
    assert (files, writing, rights) == ("[False, False]", "[False, False, False, False]", "['0000000000000000']")
    assert "hidden-value" not in variables


def test_the_caps_on_time_output_memory_and_disk():
    _, spin, after, flood, memory, disk = run(
        "x = 1",
        "while True: pass",
        "'x' in dir()",
        "print('a' + 'b' * 10**6 + 'c')",
        "bytearray(600 * 2**20)",
        "for name in 'abcd': open(name, 'wb').write(bytes(3 * 2**20))",
        timeout=2,
        max_output=200,
        memory_mb=400,
        disk_mb=8,
    )
    assert (spin.endswith("variables are gone.]\n[Timed out.]"), after) == (True, "False")
    assert flood == f"a{'b' * 99}\n[999803 bytes left out]\n{'b' * 98}c"
    assert "MemoryError" in memory
    assert "No space left" in disk


@pytest.mark.parametrize(
    "start",
    ["subprocess.Popen(['sleep', '30'])", "threading.Thread(target=time.sleep, args=[30], daemon=True).start()"],
)
def test_the_cap_on_processes_and_threads(start):
    refusal, count = run(f"import subprocess, threading, time\nfor n in range(100): {start}", "n", max_processes=16)
    assert "Error" in refusal
    assert 4 < int(count) < 16


def test_memory_is_capped_for_all_processes_together():
    hog = "[sys.executable, '-c', 'import time; x = b\"x\" * 150 * 2**20; time.sleep(8)']"
    with pytest.raises(SandboxLostError):
        run(f"import subprocess, sys; [p.wait() for p in [subprocess.Popen({hog}) for _ in range(4)]]", memory_mb=300)


def test_maths_with_the_python_tool_trains(rlx, scripted):
    data = "data.train=generated:rlx.envs.word_problems.word_problems"
    rlx(*scripted("python"), "env=tools", data, "env.sandbox.max_concurrent=3")
    assert all(row["train/turns"] == 3 and row["train/logprob_error"] < 1e-4 for row in metrics("run"))
    assert {line["reward"] for line in read_jsonl("run/rollouts/step_1.jsonl")} == {0, 1}
    assert_gone([child for child in psutil.Process().children(recursive=True) if child.name() == "bwrap"])


def test_no_sandbox_outlives_a_killed_run(child, scripted):
    data = "data.train=generated:rlx.envs.word_problems.word_problems"
    run = child(*scripted("python"), "env=tools", data, "run.steps=1000")
    run.wait_until(lambda: metrics("run"))
    run.wait_until(lambda: len(psutil.Process(run.pid).children(recursive=True)) > 12)
    started = psutil.Process(run.pid).children(recursive=True)
    run.signal(9)
    assert_gone(started)


def test_commands_and_file_names_are_utf8_whatever_the_servers_locale():
    """Python 3.6 takes ASCII in an image without a locale, which these variables make any Python do."""
    python, _, *command = server_command(SandboxConfig(backend="none"), None)
    requests = [["mark", []], ["write", [{"é": ["file", ""]}]], ["shell", ["mv é ⊗", 10, 100]], ["changes", [[]]]]
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    lines = "".join(f"{json.dumps(request)}\n" for request in requests)
    answers = subprocess.run([python, *command], input=lines, env=ascii_only, capture_output=True, text=True).stdout
    assert json.loads(answers.splitlines()[-1]) == {"result": {"⊗": ["file", ""]}}
