"""What a search refuses, without running any trial."""

import shutil
from pathlib import Path

import pytest

from rlx.artifacts.checkpoints import write_versioned
from rlx.search.plan import SearchPlan
from tests.support.runs import write_jsonl
from tests.support.searches import searching

ROWS = [{"prompt": f"say {n}", "completion": str(n)} for n in range(4)]


@pytest.fixture
def recorded(monkeypatch):
    """The first dry run leaves the record that a search writes when it begins."""
    check_resume = SearchPlan.check_resume

    def record_once(plan):
        if not plan.record.exists():
            plan.root.mkdir()
            write_versioned(plan.record, {"settings": plan.settings})
        check_resume(plan)

    monkeypatch.setattr(SearchPlan, "check_resume", record_once)


@pytest.mark.system
def test_a_resumed_search_refuses_another_measure(rlx, small, recorded):
    write_jsonl("train.jsonl", [row | {"prompt": f"now {row['prompt']}"} for row in ROWS])
    write_jsonl("val.jsonl", ROWS)
    arguments = [each for each in small if not each.startswith(("algorithm.group_size", "optim.lr"))]
    arguments += searching(2, "optim.lr=1e-3,2e-3", "algorithm=sft", "validation.by_reward=true", "dry_run=true")
    rlx(*arguments)
    output = rlx(*arguments, "env.reward=tests.support.rewards.in_the_row", "generation.max_new_tokens=4", status=2)
    assert all(f"\n  {key}: " in output for key in ("env.reward", "generation.max_new_tokens"))
    write_jsonl("val.jsonl", [row | {"completion": "other"} for row in ROWS])
    assert "the validation data: 4 rows" in rlx(*arguments, status=2)


@pytest.mark.system
def test_a_search_refuses_a_pattern_of_checkpoints(rlx, small, tiny):
    checkpoint = shutil.copytree(tiny(), "old/checkpoints/step_1")
    Path(checkpoint, "state.json").write_text("{}")
    arguments = ["algorithm=eval", "validation.temperature=0.5,1.0", "model.name=old/checkpoints/*", "run.dir=run"]
    assert "stands for several checkpoints" in rlx(*searching(2, *arguments), status=2)
    assert not Path("run").exists()
