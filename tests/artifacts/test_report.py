import json
import random
import sys
from pathlib import Path

import pytest

from rlx.artifacts.health import symptoms
from rlx.report import main
from tests.support.browser import HOSTILE, browse, marks
from tests.support.runs import metrics, read_jsonl, write_jsonl


@pytest.fixture
def report(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["report", *arguments])
        main()

    return run


def lengthen(folder, steps):
    rng, [row, *_] = random.Random(0), metrics(folder)
    write_jsonl(
        f"{folder}/metrics.jsonl", [{name: rng.random() for name in row} | {"step": n + 1} for n in range(steps)]
    )
    line = read_jsonl(f"{folder}/rollouts/step_1.jsonl")[0] | {
        "messages": [{"role": "assistant", "content": "<b>é" * 2000}]
    }
    for step in range(1, steps + 1, steps // 20):
        write_jsonl(f"{folder}/rollouts/step_{step}.jsonl", [line | {"group_id": str(n // 4)} for n in range(100)])


def test_a_long_run_gives_a_small_page(rlx, small, report):
    rlx(*small, "run.steps=1")
    lengthen("run", 10_000)
    report("run")
    assert Path("run/report.html").stat().st_size < 10e6


def test_the_page_is_kept_current(rlx, small, monkeypatch):
    seen = []
    monkeypatch.setattr("rlx.artifacts.run._REPORT_SECONDS", 0)
    monkeypatch.setattr("rlx.artifacts.run.refresh_report", lambda *_: seen.append(len(metrics("run"))))
    rlx(*small)
    assert seen[0] < seen[-1] == 3


def test_a_failed_run_says_so(rlx, small):
    rlx(*small, "env.reward=tests.support.rewards.always_raises", status=2)
    assert "The run failed: Every episode of 8 groups" in Path("run/report.html").read_text()


def test_a_folder_without_runs_is_refused(report, capsys):
    with pytest.raises(SystemExit, match="2"):
        report(".")
    assert "is no run" in capsys.readouterr().err


HEALTHY = {"train/lr": 1, "train/entropy": 1, "train/logprob_error": 0.004, "tokens/trained": 9, "time/step": 9}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"train/groups_uniform": 0.95, "train/grad_norm": 1}, "hardly learns"),
        ({"train/truncated": 0.95}, "95% of answers are truncated"),
        ({"train/entropy": 0.01}, "Entropy has collapsed"),
        ({"train/logprob_error": 0.03}, "has grown from 0.004 to 0.03"),
        ({"time/trainer_idle_share": 0.9}, "waits for the engines"),
        ({"time/trainer_idle_share": 0.9, "time/engine_idle_share": 0.8}, "the environment is slow"),
    ],
)
def test_the_usual_failures_are_put_in_words(change, words):
    assert [words in message for _, message in symptoms(HEALTHY, [HEALTHY | change])] == [True] * bool(words)


@pytest.mark.system
def test_a_sweep_in_a_browser(rlx, small, report):
    rlx(*(own for own in small if "optim.lr" not in own), "-m", "optim.lr=0,1e-3")
    lines = read_jsonl(path := "run/optim.lr=0/rollouts/step_3.jsonl")
    call = {"function": {"name": "room", "arguments": {"name": "<i>"}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": HOSTILE}]
    write_jsonl(path, [lines[0] | {"messages": turns, "reward": 5, "env": "other"}, *lines[1:]])
    report("run")

    def look(page):
        assert page.locator("#runs th").all_inner_texts() == ["run", "optim.lr", "state", "result"]
        assert "optim.lr=0: The model cannot learn" in page.inner_text("#warnings")
        drawn = marks(page, "#curves .plot", "Line", "y")
        assert drawn[0] == pytest.approx([row["train/reward"] for row in metrics("run/optim.lr=0")], rel=1e-4)
        assert len(drawn) == 2
        page.wait_for_selector("pre.call")
        assert page.locator(".rollout pre").all_text_contents()[0] == 'room({"name": "<i>"})'
        assert page.locator(".tool pre").text_content()[:-1] == HOSTILE[:-1]
        assert (page.title(), page.locator("img").count()) == ("run", 0)
        for field, choice, count in [
            ("env", "function", 11),
            ("group", lines[-1]["group_id"], 4),
            ("step", "training, step 1", None),
        ]:
            page.select_option(f"#{field}", choice)
            assert count in (None, page.locator(".rollout").count())
        page.select_option("#group", "(all)")
        page.fill("#low", "0.1")
        expected = [line for line in read_jsonl("run/optim.lr=0/rollouts/step_1.jsonl") if line["reward"] >= 0.1]
        assert page.locator(".rollout").count() == len(expected)
        page.locator("#time").scroll_into_view_if_needed()
        page.wait_for_function("() => document.getElementById('time').plot !== undefined")
        waited = sum(row["time/rollout"] for row in metrics("run/optim.lr=0"))
        assert marks(page, "#time", "HBar", "right")[0][0] == pytest.approx(waited)

    browse("run/report.html", look)


@pytest.mark.system
@pytest.mark.matrix
def test_a_long_run_in_a_browser(rlx, small, report):
    rlx(*small, "run.steps=1")
    lengthen("run", 10_000)
    report("run")

    def look(page):
        assert json.loads(page.text_content("#data"))["runs"][0]["curves"]["train/reward"]["x"][-1] == 10_000
        assert "The others are in rollouts/" in page.inner_text("#count")

    browse("run/report.html", look)
