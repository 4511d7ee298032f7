"""Sources that only validate, the benchmarks within a set, and what the plan says of the data."""

from collections import Counter
from pathlib import Path

import pytest

from rlx.config.sections import DataConfig, SourceConfig
from rlx.data.loading import load_data
from rlx.envs.math import MathEnv
from rlx.envs.sudoku import SudokuEnv
from tests.support.runs import metrics, write_jsonl

DRY = ("model.name=a/b", "dry_run=true")


def rows(name, count, **more):
    return write_jsonl(name, [{"prompt": f"{name} {n}", "answer": n} | more for n in range(count)])


@pytest.mark.parametrize("sizes", [(40, 1, 2), (1, 3, 50), (5, 5, 5)])
@pytest.mark.parametrize("limit", [3, 7])
def test_max_prompts_reaches_every_source_and_none_is_trained_on(sizes, limit):
    sources = {name: SourceConfig(validation=rows(name, size)) for name, size in zip("abc", sizes, strict=True)}
    config, env = DataConfig(train=rows("train", 4), sources=sources), MathEnv()
    data = load_data(config, env, owners=dict.fromkeys(sources, env), max_prompts=limit)
    assert [task.id for task in data.train] == [f"train:{n}" for n in range(4)]
    assert {data.validation[place].env for place in range(limit)} == set("abc")
    assert len({task.id for task in data.validation}) == sum(sizes)


def test_a_source_that_generates_its_tasks_only_validates_at_weight_0():
    owners = {"sums": MathEnv(), "grids": SudokuEnv(4, None, 10)}
    for weight, trained in ((1, {"sums", "grids"}), (0, {"sums"})):
        sources = {"sums": SourceConfig(rows("sums", 3)), "grids": SourceConfig(validation="generated", weight=weight)}
        data = load_data(DataConfig(sources=sources), MathEnv(), owners=owners)
        assert (data.train.envs, data.validation.envs) == (trained, {"grids"})


@pytest.mark.parametrize(
    ("files", "counts"),
    [
        ({"aime_2024.jsonl": None, "aime_2025.jsonl": None}, {"aime_2024": 2, "aime_2025": 2}),
        ({"a.jsonl": "org/quiz", "b.jsonl": "amc"}, {"org_quiz": 2, "amc": 2}),
        ({"a.jsonl": "maths", "b.jsonl": "maths"}, {"a": 2, "b": 2}),
        ({"test-00000-of-00002.jsonl": None, "test-00001-of-00002.jsonl": None}, {"": 4}),
    ],
)
def test_files_and_data_sources_are_benchmarks_and_shards_are_not(files, counts):
    for name, source in files.items():
        rows(name, 10, data_source=source)
    data = load_data(DataConfig(train=rows("train", 2), validation="*.jsonl"), MathEnv(), max_prompts=4)
    assert Counter(data.validation[place]._benchmark for place in range(4)) == counts


def test_a_source_beside_data_train_is_played_by_its_own_environment(rlx, small):
    source = [f"data.sources.quiz.validation={rows('quiz.jsonl', 2)}", "data.sources.quiz.env.kind=prompts"]
    rlx(*small, *source, "data.validation=val.jsonl", "run.steps=1")
    last = metrics("run")[-1]
    assert last["val/env/quiz/reward"] == 0 < last["train/env/function/reward"]
    assert last["val/reward"] == pytest.approx(last["val/env/function/reward"] * 3 / 5)


def test_the_plan_names_all_that_is_not_read(rlx):
    Path("rows/old").mkdir(parents=True)
    rows("rows/a.jsonl", 2, empty=None)
    turn = {"role": "user", "content": "q", "mood": "calm"}
    late = {"prompt": [turn], "answer": 1, "hint": "h", "tools": [{"name": "f"}]}
    write_jsonl("rows/b.jsonl", [{"prompt": "q", "answer": 1}, late])
    rows("rows/test.jsonl", 1)
    Path("rows/notes.txt").write_text("?")
    plan = rlx(*DRY, "data.train=rows")
    assert "4 tasks (prompt in 'prompt', answer in 'answer', tools in 'tools')" in plan
    assert "unused: hint, prompt.*.mood\n" in plan
    assert "not read: rows/test.jsonl (another split), rows/notes.txt, rows/old/\n" in plan
    assert "unused: hint, tools, prompt.*.mood\n" in rlx(*DRY, "data.train=rows", "env=tools")
    plan = rlx(*DRY, "data.train=rows", "env=function", "env.reward=tests.support.rewards.vowels")
    assert "in the row that goes to tests.support.rewards.vowels: hint\n" in plan
    assert "unused: prompt.*.mood\n" in plan
