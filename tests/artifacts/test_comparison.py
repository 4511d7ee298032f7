import itertools
import json
import math
import re
import shutil
import statistics
import sys
from pathlib import Path

import pytest
import yaml

from rlx import report, status
from rlx.artifacts.comparison.intervals import t_quantile
from rlx.artifacts.results_by_step import results_table
from tests.support.browser import HOSTILE, browse, marks
from tests.support.runs import metrics, read_jsonl, write_jsonl

# scipy.stats.t.ppf(0.975, freedom)
T = {1: 12.706204736, 2: 4.302652730, 3: 3.182446305, 4: 2.776445105, 5: 2.570581836, 1000: 1.962339081}


@pytest.fixture
def show(monkeypatch, capsys):
    """Runs both commands. Gives the lines of rlx.status with single spaces, and the data of the report."""

    def run(*folders):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["status", *folders])
        status.main()
        lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
        monkeypatch.setattr(sys, "argv", ["report", *folders, "--to", "page.html"])
        report.main()
        return lines, json.loads(re.search('id="data".*?>(.*?)</script>', Path("page.html").read_text())[1])

    return run


def interval(values):
    mean, width = statistics.mean(values), T[len(values) - 1] * statistics.stdev(values) / math.sqrt(len(values))
    return mean, mean - width, mean + width


def copy_run(source, path, settings, **manifest):
    shutil.copytree(source, path, ignore=shutil.ignore_patterns("report.html", "checkpoints"))
    config = yaml.safe_load(Path(path, "config.yaml").read_text())
    for key, value in settings.items():
        config[key.split(".")[0]][key.split(".")[1]] = value
    Path(path, "config.yaml").write_text(yaml.safe_dump(config))
    Path(path, "run.json").write_text(json.dumps(json.loads(Path(path, "run.json").read_text()) | manifest))


@pytest.mark.parametrize("freedom", T)
def test_students_t(freedom):
    assert t_quantile(freedom) == pytest.approx(T[freedom], rel=1e-7)


@pytest.fixture
def sweep(rlx, small):
    rlx(*small, "run.steps=2")
    members = {
        "a": (1, 0.1, [0.1, 0.2], {}),
        "b": (2, 0.1, [0.3, 0.5], {}),
        "c": (3, 0.1, [0.2, 0.9], {}),
        "c_again": (3, 0.1, [9, 9], {}),
        "failed": (4, 0.1, [9], {"finished_step": None, "error": "no disk"}),
        "running": (5, 0.1, [9], {"finished_step": None}),
        "single": (1, 0.2, [0.4, 0.7], {}),
    }
    for name, (seed, lr, rewards, manifest) in members.items():
        copy_run("run", f"sweep/{name}", {"run.seed": seed, "optim.lr": lr}, **manifest)
        write_jsonl(f"sweep/{name}/metrics.jsonl", [{"step": n + 1, "train/reward": r} for n, r in enumerate(rewards)])


def test_seeds_are_grouped_and_what_is_left_out_is_named(sweep, show):
    lines, page = show("sweep")
    mean, low, high = interval([0.2, 0.5, 0.9])
    assert f"optim.lr=0.1 3 1, 2, 3 2 train/reward {mean:.3f} ({low:.3f} to {high:.3f})" in lines
    assert "optim.lr=0.2 1 1 2 train/reward 0.700 (no interval)" in lines
    assert lines[-3:] == page["seed_table"]["notes"]
    assert lines[-3:] == [
        "c_again is left out: another run has the same settings and the same seed.",
        "failed is left out: failed, at step 1 of 2.",
        "running is left out: not finished, at step 1 of 2.",
    ]
    band, line = (group["curves"]["train/reward"] for group in page["groups"])
    for step, rewards in enumerate([[0.1, 0.3, 0.2], [0.2, 0.5, 0.9]]):
        assert [band[name][step] for name in ("y", "low", "high")] == pytest.approx(interval(rewards), rel=1e-4)
    assert line == {"x": [1, 2], "y": [0.4, 0.7]}
    assert "Mean over seeds" not in show("sweep/a", "sweep/single")[0]

    write_jsonl("sweep/b/metrics.jsonl", metrics("sweep/b")[:1])  # as after early stopping
    lines, page = show("sweep/a", "sweep/b")
    assert lines[-1] == "These runs finished at different steps, and each counts with its last: a at 2, b at 1."
    assert page["groups"][0]["curves"]["train/reward"]["x"] == [1]

    identity = json.loads(Path("run/run.json").read_text())["identity"]
    row = {"step": 2, "val/reward": 0.125, "val/skipped_prompts": 2, "val/reward_floor": 0.05}
    for key, labels in {
        "plug-in code": ["version 1 (as in a1)", "version 2 (as in b1)"],
        "data.train": ["a", "b"],
        "rlx.given.advantage, its code": ["a", "b"],
    }.items():
        for value, seed in itertools.product("ab", (1, 2)):
            settings = {"run.seed": seed, "checkpoint.metric": "val/reward"}
            copy_run("run", f"mixed/{value}{seed}", settings, identity=identity | {key: value, "run.seed": seed})
            write_jsonl(f"mixed/{value}{seed}/metrics.jsonl", [row])
        lines, page = show("mixed")
        assert page["seed_table"]["rows"] == [
            [f"{key}: {label}", "2", "1, 2", "2", "val/reward", "0.125 (no interval)"] for label in labels
        ]
        shutil.rmtree("mixed")
    assert "1 finished 2/2 0.125 at step 2, without 2 skipped prompts" in lines
    assert lines[-1] == "b2 counts without 2 skipped prompts of its last validation. Its val/reward_floor is 0.050."


@pytest.fixture
def evaluations(rlx, tiny):
    """The second has the prompts in another order, one that the first lacks, and lacks one."""
    scores = {
        "first": {"easy": {"a": 0, "b": 1, "c": 0.5, "d": 0}, "hard": {"e": 0, "f": 1, "only one": 1}},
        "second": {"easy": {"d": 1, "c": 0.5, "b": 0.75, "a": 1}, "hard": {"only two": 0, "f": 1, "e": 1}},
    }
    for (name, benchmarks), temperature in zip(scores.items(), (1.0, 0.5), strict=True):
        Path(f"{name}_data").mkdir()
        for benchmark, prompts in benchmarks.items():
            rows = [{"prompt": prompt, "score": float(score)} for prompt, score in prompts.items()]
            write_jsonl(f"{name}_data/{benchmark}.jsonl", rows)
        arguments = [f"model.name={tiny()}", "algorithm=eval", f"data.validation={name}_data", f"run.dir={name}"]
        arguments += ["env=function", "env.reward=tests.support.rewards.in_the_row", "generation.max_new_tokens=4"]
        sampling = ["validation.samples_per_prompt=2", f"validation.temperature={temperature}"]
        rlx(*arguments, *sampling, "algorithm.prompts_per_step=3", "cluster.gpus_per_node=0")


def test_evaluations_are_paired_by_content_and_shown_by_step(evaluations, show):
    lines, page = show("first", "second")
    for start, differences, counts in [
        ("all 6 0.417 0.875", [1, -0.25, 0, 1, 1, 0], "3 1 2"),
        ("easy 4 0.375 0.812", [1, -0.25, 0, 1], "2 1 1"),
        ("hard 2 0.500 1.000", [1, 0], "1 0 1"),
    ]:
        mean, low, high = interval(differences)
        assert f"{start} {mean:+.3f} ({low:+.3f} to {high:+.3f}) {counts}" in lines
    assert lines[-3:] == [
        'Left out, since only first has a score for them: 1 prompt, "only one".',
        'Left out, since only second has a score for them: 1 prompt, "only two".',
        "first and second sample differently: validation.temperature is 1.0 and 0.5.",
    ]
    changed = page["comparisons"][0]["prompts"]
    assert [(prompt["label"], prompt["difference"]) for prompt in changed] == [
        ("a", 1),
        ("d", 1),
        ("e", 1),
        ("b", -0.25),
    ]
    for side, name in zip(changed[0]["sides"], ("first", "second"), strict=True):
        saved = [line for path in sorted(Path(name).glob("rollouts/*")) for line in read_jsonl(path)]
        answer = next(line["messages"][1]["content"] for line in saved if line["messages"][0]["content"] == "a")
        assert [message["text"] for message in side["messages"]] == [answer]

    final = metrics("first")[-1]
    cell = "{:.3f} ({:.3f} to {:.3f})".format(
        *(final[f"val/benchmark/hard/pass@2{end}"] for end in ("", "_low", "_high"))
    )
    [table] = page["results"]
    assert next(row for row in table["rows"] if row[:2] == ["hard", "first"])[table["headers"].index("pass@2")] == cell
    assert page["runs"][0]["curves"] == {}
    assert [(part["title"], len(part["lines"])) for part in page["runs"][0]["rollouts"]] == [("easy", 8), ("hard", 6)]

    copy_run("first", "graded", {"env.reward": "my.other"})
    Path("graded/rollouts/val_step_3.jsonl").unlink()
    Path("graded/prompt_index.jsonl").unlink()  # which an evaluation of an earlier release lacks
    lines, _ = show("first", "graded")
    assert "all 6 0.417 0.417 +0.000 (no interval) 0 0 6" in lines
    assert lines[-2] == "graded has lost 1 file of its answers, such as graded/rollouts/val_step_3.jsonl."
    assert lines[-1].startswith("first and graded are graded differently: env.reward is")

    for step, source in ((10, "second"), (2, "first"), (0, "first")):
        copy_run(source, f"steps/step_{step}", {"model.name": f"grpo/checkpoints/step_{step}" if step else "base"})
    lines, page = show("steps")
    assert "Results by step of grpo/checkpoints" in lines
    [drawn] = page["by_step"][0]["lines"]
    assert drawn["data"]["x"] == [0, 2, 10]
    assert drawn["data"]["y"] == pytest.approx([3.5 / 7, 3.5 / 7, 5.25 / 7])
    assert [each["names"] for each in page["comparisons"]] == [["step_0", "step_2"], ["step_0", "step_10"]]
    pairs = [
        [name.removeprefix("steps/") for name in each["names"]] for each in show("first", "steps")[1]["comparisons"]
    ]
    assert pairs[:3] == [["first", f"step_{step}"] for step in (0, 2, 10)]
    assert pairs[3:] == [["step_0", "step_2"], ["step_0", "step_10"]]

    identity = json.loads(Path("first/run.json").read_text())["identity"]
    for name, year in (("before", 2001), ("after", 2002)):
        given = {"rlx.given.reward, its code": name}
        copy_run("first", f"eval/{name}", {}, created=f"{year}-01-01T00:00:00", identity=identity | given)
    skipping = final | {"val/skipped_prompts": 2, "val/reward_floor": 0.25}
    write_jsonl("eval/after/metrics.jsonl", [skipping])
    lines, page = show("eval")
    assert page["comparisons"][0]["names"] == ["before", "after"]
    assert lines[-1] == "before and after were given different objects: rlx.given.reward, its code."
    assert "after: 2 skipped prompts left out; counted as wrong, they make the reward 0.250." in lines
    assert show("eval/after", "eval/before")[1]["comparisons"][0]["names"] == ["after", "before"]
    results = json.loads(Path("first/results.json").read_text())
    Path("first/results.json").write_text(json.dumps(results | {"metrics": skipping}))
    assert "without 2 skipped prompts (reward_floor 0.250)" in results_table({1: Path("first")}, {})


@pytest.mark.system
def test_seeds_and_evaluations_in_a_browser(sweep, evaluations, show):
    def look_at_seeds(page):
        assert "0.700 (no interval)" in page.inner_text("#seeds")
        lows = [interval(rewards)[1] for rewards in ([0.1, 0.3, 0.2], [0.2, 0.5, 0.9])]
        page.locator("#curves .plot").first.scroll_into_view_if_needed()
        page.wait_for_function("() => document.querySelector('#curves .plot').plot !== undefined")
        assert marks(page, "#curves .plot", "VArea", "low") == [pytest.approx(lows, rel=1e-4)]

    def look_at_evaluations(page):
        assert page.locator("#training").is_hidden()
        page.wait_for_selector(".change .sides")
        assert page.locator(".change .assistant pre").last.text_content()[:-1] == HOSTILE[:-1]
        page.select_option("#direction", "worse")
        assert page.locator(".change summary b").all_inner_texts() == ["1 → 0.75"]

    show("sweep")
    browse("page.html", look_at_seeds)
    for path in Path("second/rollouts").iterdir():
        answer = {"role": "assistant", "content": HOSTILE}
        write_jsonl(path, [line | {"messages": [line["messages"][0], answer]} for line in read_jsonl(path)])
    show("first", "second")
    browse("page.html", look_at_evaluations)
