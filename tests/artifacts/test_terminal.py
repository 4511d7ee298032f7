"""Others' text stays text on a terminal, and commands end quietly or save when they are cut off."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rlx.errors import exit_on_error
from rlx.text import one_line, printable, shell_command
from tests.support.runs import checkpoints, metrics, write_jsonl
from tests.support.terminals import Terminal

NASTY = "[/b]\x1b]0;title\x07\x1b[2J\x9b31m\u202e\x0e"
SPELLED = r"[/b]\x1b]0;title\x07\x1b[2J\x9b31m\u202e\x0e"
RLX = [sys.executable, "-m", "rlx"]
REWARD = f"""
def score(completion, row):
    if row["n"] == 1:
        raise ValueError({NASTY!r} + "x" * 10**6)
    print("[/INST]", end="", flush=True)
    return len(completion)
"""


def as_a_shell_reads(command):
    listed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True).stdout
    return os.fsdecode(listed).split("\0")[:-1]


def test_text_is_escaped_and_cut_in_the_middle():
    assert one_line(f"né 中 {NASTY}\n\ud800") == f"né 中 {SPELLED}\\n\\ud800"
    assert one_line("a" * 1000 + "b" * 1000, 100) == "a" * 75 + " [and 1,900 more characters] " + "b" * 25
    assert one_line("\0" * 50, 80) == r"\x00" * 15 + " [and 30 more characters] " + r"\x00" * 5
    lines = printable("\n".join(map(str, range(1000)))).split("\n")
    assert lines == [*map(str, range(100)), "[and 800 more lines]", *map(str, range(900, 1000))]


def test_a_command_is_one_line_that_is_neither_cut_nor_changed():
    arguments = ["python", "-m", "rlx", "a=it's\n\\n\t!", f"b={NASTY}1", "c=no\u00a0break\udcff", "d=" + "long " * 900]
    _, line = printable(f"To resume:\n  {shell_command(arguments)}").split("\n")
    assert as_a_shell_reads(line) == arguments


@pytest.mark.system
def test_a_run_on_a_narrow_terminal_shows_text_as_text_and_a_command_to_copy(small):
    Path("noisy.py").write_text(REWARD)
    data = write_jsonl(
        f"a{NASTY}.jsonl".replace("/", ""), [{"id": f"{NASTY}{n}", "prompt": NASTY, "n": n} for n in range(9)]
    )
    arguments = [
        *small,
        f"data.train='{data}'",
        "env.reward=noisy.score",
        f"run.name='{NASTY.replace('/', '')}'",
        "run.steps=9999",
    ]
    with Terminal(*RLX, *arguments) as terminal:
        terminal.read_until("step    4/9999")
        terminal.process.terminate()
        terminal.read_until()
        assert terminal.process.wait() == 143, terminal.raw
    lines = terminal.lines()
    text = "\n".join(lines)
    assert "━" in terminal.raw
    assert "━" not in text
    assert f"ValueError: {SPELLED}xxx" in text
    assert max(map(len, lines)) < 2100
    assert text.count("[/INST]") == terminal.raw.count("[/INST]") >= 4 * 3 * 4
    [command] = [line for line in lines if " -m rlx " in line]
    assert set(as_a_shell_reads(command)[3:]) == set(arguments)


def test_the_bar_leaves_what_this_process_prints_as_it_is():
    script = (
        "import sys, time\n"
        "from rlx.artifacts.console import Progress\n"
        "progress = Progress(0, 4)\n"
        "print('[/INST]', end='', flush=True)\n"
        "time.sleep(0.3)\n"
        "print(' [bold]:smile:\\na\\n' + 'word ' * 40, file=sys.stderr)\n"
        "progress.close()\n"
    )
    with Terminal(sys.executable, "-c", script) as terminal:
        terminal.read_until()
    assert terminal.lines() == ["[/INST] [bold]:smile:", "a", "word " * 40, ""]


def test_the_summary_the_status_and_errors_are_text(rlx, small):
    write_jsonl("train.jsonl", [{"prompt": NASTY + "b" * 450, "n": n} for n in range(3)])
    output = rlx(*small, "run.steps=1", f"run.dir='runs/{NASTY}'".replace("[/b]", "[b]"))
    assert f"Prompt: {SPELLED}bbb" in output
    write_jsonl("train.jsonl", [{NASTY + "k" * 10**6: 1}])
    output += rlx(*small, status=2)
    assert all(line.isprintable() and len(line) < 2100 for line in output.split("\n"))

    with Terminal(sys.executable, "-m", "rlx.status", "runs") as terminal:
        terminal.read_until()
        assert terminal.process.wait() == 0, terminal.raw
    assert r"[b]\x1b]0;" in "".join(terminal.lines())


@pytest.mark.system
def test_a_closed_terminal_saves_the_run(small):
    with Terminal(*RLX, *small, "run.steps=9999") as terminal:
        terminal.read_until("step    2/9999")
        terminal.hang_up()
        assert terminal.process.wait(60) == 128 + signal.SIGHUP
    assert checkpoints("run")[-1] >= metrics("run")[-1]["step"] >= 2


def ignore_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


@pytest.mark.system
def test_a_run_under_nohup_goes_on(small, child):
    run = child(*small, "run.steps=20", prepare=ignore_hangups)
    run.wait_until(lambda: metrics("run"))
    run.signal(signal.SIGHUP)
    assert (run.result().status, metrics("run")[-1]["step"]) == (0, 20)


@pytest.mark.parametrize("is_dry_run", [True, False])
def test_a_reader_that_has_gone_is_no_error(small, is_dry_run):
    reading, writing = os.pipe()
    os.close(reading)
    arguments = [*small, "dry_run=true"] if is_dry_run else ["--help"]
    ended = subprocess.run([*RLX, *arguments], stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize("module", ["rlx", "rlx.status", "rlx.report", "rlx.export", "rlx.convert", "rlx.doctor"])
def test_ctrl_c_during_the_imports_is_quiet(monkeypatch, module):
    Path("slow").mkdir()
    Path("slow/numpy.py").write_text(
        "import time\nprint('importing')\ntry: time.sleep(60)\nexcept BaseException: 1 / 0"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("slow").absolute()), prepend=os.pathsep)
    with Terminal(sys.executable, "-m", module, "x") as terminal:
        terminal.read_until("importing\r\n")
        time.sleep(0.05)
        terminal.type(b"\x03")
        terminal.read_until()
        assert terminal.process.wait() == 130
    assert terminal.raw.replace("^C", "") == "importing\r\n"


def test_a_bug_s_traceback_and_a_library_s_log_are_text(monkeypatch):
    Path("broken").mkdir()
    Path("broken/numpy.py").write_text(
        f"import logging\nlogging.getLogger('x').error({NASTY!r})\nraise OSError({NASTY!r})"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("broken").absolute()), prepend=os.pathsep)
    with Terminal(*RLX) as terminal:
        terminal.read_until()
    lines = terminal.lines()
    assert (lines[0], lines[-2]) == (SPELLED, f"OSError: {SPELLED}")


def test_ctrl_c_that_a_library_turns_into_its_own_error_is_quiet():
    with pytest.raises(SystemExit, match="130"), exit_on_error():
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            raise ImportError("the extension did not load") from None


def test_a_program_that_imports_rlx_keeps_its_streams_and_its_ctrl_c():
    Path("mine").mkdir()
    Path("mine/__init__.py").write_text("import rlx")
    Path("mine/__main__.py").write_text(
        "import signal, sys\n"
        "assert sys.stdout is sys.__stdout__ and signal.getsignal(signal.SIGINT) is signal.default_int_handler"
    )
    with Terminal(sys.executable, "-m", "mine", "rlx") as terminal:
        terminal.read_until()
        assert terminal.process.wait() == 0, terminal.raw
