import json
import sys
from pathlib import Path

import pytest

from rlx import status
from rlx.artifacts.collapse import CollapseDetector
from rlx.artifacts.diagnosis import _likely_cause, collapse_behind
from rlx.artifacts.rollouts import Rollouts
from rlx.errors import RunError
from rlx.policy.optimizer import finite
from tests.support.curves import COLLAPSING, HEALTHY, Validations, first_alarm
from tests.support.runs import checkpoints, write_jsonl

GOOD = {"train/reward": 0.6, "train/entropy": 0.8, "train/truncated": 0.1, "train/length": 100, "train/lr": 1e-5}
NOISE = GOOD | {"train/reward": 0.0, "train/entropy": 3.0}
CONFIG = {"optim.lr": 1e-5, "optim.max_grad_norm": 1.0, "model.dtype": "auto", "algorithm.kl_coef": 0.0}
CONFIG |= {"algorithm.importance_correction": "auto", "algorithm.max_staleness": 8, "algorithm.passes": 4}


def numbered(*rows):
    return [row | {"step": step} for step, row in enumerate(rows, 1)]


def collapse(rows, saved=None):
    return CollapseDetector(saved or Validations(), rows).collapse


def validated(right, prompts=100, row=GOOD):
    """A run with a validation after each step, of which so many prompts are right."""
    saved = Validations()
    saved.rewards = {step: [task < count for task in range(prompts)] for step, count in enumerate(right, 1)}
    return numbered(*(row | {"val/reward": count / prompts} for count in right)), saved


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_noise_raises_no_alarm(name):
    assert [first_alarm(*HEALTHY[name](seed, steps=60)) for seed in range(4)] == [None] * 4


@pytest.mark.parametrize("name", COLLAPSING)
def test_a_collapse_is_found_and_a_good_step_comes_before_it(name):
    saved, rows = COLLAPSING[name](seed=4, steps=100)  # it breaks at step 70
    found = collapse(rows, saved)
    assert first_alarm(saved, rows) >= 70
    assert 40 <= found.last_good_step < found.step <= 70


@pytest.mark.matrix
def test_false_alarms_are_rare():
    alarms = [first_alarm(*run(seed)) is not None for run in HEALTHY.values() for seed in range(100)]
    assert sum(alarms) <= len(alarms) / 100


@pytest.mark.parametrize("entropy", [0.16, 3.3])
def test_the_first_update_breaks_a_weak_model(entropy):
    first = {"train/reward": 0.104, "train/entropy": 1.65 if entropy < 1 else 1.1}
    rows = numbered(first, *[{"train/reward": 0.0, "train/entropy": entropy}] * 3)
    assert collapse(rows[:3]) is None
    assert (collapse(rows).step, collapse(rows).last_good_step) == (2, 0)


def test_truncated_answers_count_only_once_the_validation_is_gone_too():
    rows, saved = validated([8, 8, 8, 0], prompts=128)
    rows[1:] = [row | {"train/reward": 0.0, "train/truncated": 1.0} for row in rows[1:]]
    for row in rows[1:3]:
        del row["val/reward"]
    assert collapse(rows, saved).step == 2
    assert collapse([*rows[:3], rows[3] | {"val/reward": 8 / 128}], saved) is None


def test_training_figures_describe_older_weights():
    assert collapse(numbered(*[GOOD] * 20, *[NOISE] * 3)).last_good_step == 19
    assert collapse(numbered(*[GOOD | {"train/staleness_max": 2}] * 20, *[NOISE] * 3)).last_good_step == 17


def test_a_run_that_has_recovered_is_not_collapsed_and_can_collapse_again():
    rows = [*[GOOD] * 20, *[NOISE] * 30, *[GOOD] * 3]
    assert collapse(numbered(*rows[:-2])).step == 21
    assert collapse(numbered(*rows)) is None
    assert collapse(numbered(*rows, *[NOISE] * 3)).step == 54
    assert collapse(*validated([60, 60, 0, 35])).step == 3
    assert collapse(*validated([60, 60, 0, 55])) is None


def test_a_validation_must_fall_by_more_than_its_noise():
    assert collapse(*validated([3, 0], prompts=5)) is None
    assert collapse(*validated([60, 0])).evidence == ("val/reward fell from 0.600 at step 1 to 0.000 at step 2",)


@pytest.mark.parametrize(("prompt", "is_collapse"), [("same", True), ("harder", False)])
def test_other_validation_prompts_after_a_resume_are_no_collapse(tmp_path, prompt, is_collapse):
    saved = Rollouts(tmp_path / "rollouts")
    for step, (text, reward) in enumerate([("same", 1.0), (prompt, 0.0)], 1):
        chats = ([{"role": "user", "content": f"{text} {n}"}, {"role": "assistant", "content": ""}] for n in range(30))
        lines = ({"task_id": n, "messages": chat, "turns": 1, "answer": None} for n, chat in enumerate(chats))
        saved.write(step, (line | {"reward": reward} for line in lines), validation=True)
    assert bool(collapse(numbered(GOOD | {"val/reward": 1.0}, GOOD | {"val/reward": 0.0}), saved)) == is_collapse


def test_rewards_below_zero_are_measured_from_the_lowest(tmp_path):
    saved = Rollouts(tmp_path / "rollouts")
    saved.write(1, [{"reward": -1.0}, {"reward": 1.0}])
    start = [GOOD | {"train/reward": 0.1}] * 10
    assert collapse(numbered(*start, *[NOISE | {"train/reward": -0.1}] * 3), saved) is None
    assert collapse(numbered(*start, *[NOISE | {"train/reward": -1.0}] * 3), saved).step == 11


def test_the_lowest_reward_is_known_without_saved_rollouts(tmp_path):
    saved = Rollouts(tmp_path / "rollouts")
    start = [GOOD | {"train/reward": 0.1, "train/reward_min": -1.0}] * 10
    assert collapse(numbered(*start, *[NOISE | {"train/reward": -0.1}] * 3), saved) is None
    assert collapse(numbered(*start, *[NOISE | {"train/reward": -1.0}] * 3), saved).step == 11


def test_a_gradient_that_is_not_finite_is_a_collapse_once_the_run_has_trained():
    with pytest.raises(RunError) as raised:
        finite(float("nan"))
    found = collapse_behind(str(raised.value), CollapseDetector(Validations(), numbered(*[GOOD] * 7)))
    assert (found.step, found.last_good_step, found.evidence) == (8, 6, ("the gradient norm is nan",))
    assert collapse_behind(str(raised.value), CollapseDetector(Validations())) is None


@pytest.mark.parametrize(
    ("before", "after", "config", "cause"),
    [
        ({}, {}, {}, "optim.lr=1e-05 is too high"),
        ({}, {}, {"optim.lr": 1e-6}, "optim.lr=1e-05 is too high"),  # a resume has lowered it since
        ({}, {"train/logprob_error": 0.9}, {}, "optim.lr=1e-05 is too high"),  # the gap is a consequence
        ({"train/logprob_error": 0.08}, {}, {}, "algorithm.importance_correction=auto"),
        ({"train/logprob_error": 0.08, "train/importance_out_of_bounds": 0.01}, {}, {}, "model.dtype=auto"),
        ({"train/staleness_max": 8}, {}, {}, "algorithm.max_staleness=8"),
        (
            {"train/staleness_max": 1},
            {},
            {"algorithm.importance_correction": "none"},
            "algorithm.importance_correction",
        ),
        ({"train/clip_fraction": 0.4}, {}, {}, "algorithm.passes=4"),
        ({}, {}, {"algorithm.entropy_coef": 0.1}, "algorithm.entropy_coef=0.1"),
    ],
)
def test_the_cause_follows_the_evidence(before, after, config, cause):
    found = collapse(numbered(*[GOOD | before] * 20, *[NOISE | before | after] * 3))
    assert _likely_cause(found, CONFIG | config).startswith(cause)


def test_a_slow_decline_is_put_down_to_the_missing_kl():
    decline = [GOOD | {"train/reward": 0.6 - n / 100, "train/entropy": 0.8 + n / 20} for n in range(60)]
    found = collapse(numbered(*[GOOD] * 20, *decline))
    assert _likely_cause(found, CONFIG).startswith("algorithm.kl_coef=0,")
    assert _likely_cause(found, CONFIG | {"algorithm.kl_coef": 0.1}).startswith("optim.lr=")


@pytest.mark.system
@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_a_run_that_blows_up_after_a_resume_keeps_and_names_its_last_good_checkpoint(
    rlx, chatty, algorithm, monkeypatch, capsys
):
    answers = {"completion": "yes"} if algorithm == "sft" else {"chosen": "yes", "rejected": "no"}
    rows = [{"prompt": f"say {n}", **answers} for n in range(4)]
    if algorithm == "dpo":  # with labels that contradict each other, no large update can get them all right
        rows += [row | {"chosen": "no", "rejected": "yes"} for row in rows]
    arguments = [f"model.name={chatty}", f"algorithm={algorithm}", f"data.train={write_jsonl('train.jsonl', rows)}"]
    arguments += ["algorithm.prompts_per_step=8", "checkpoint.every=2", "checkpoint.keep_top_k=0", "run.dir=run"]
    assert "collapsed" not in rlx(*arguments, "optim.lr=1e-3", "run.steps=2")
    arguments += ["optim.lr=10", "run.accept_changes=true"]
    output = rlx(*arguments, "run.steps=7")
    assert output.count("The run collapsed at step 4: train/loss rose from") == 2  # as it happens, and at the end
    assert output.count("Likely cause: optim.lr=10 is too high") == 2
    assert output.count("Last good checkpoint: run/checkpoints/step_2.") == 2
    assert checkpoints("run") == [2, 7]

    assert "warning: The run collapsed at step 4" in rlx(*arguments, "run.steps=8")
    assert checkpoints("run") == [2, 8]
    assert json.dumps("The run collapsed at step 4")[:-1] in Path("run/report.html").read_text()
    Path("run/checkpoints/step_2").rename("elsewhere")
    monkeypatch.setattr(sys, "argv", ["status", "run"])
    status.main()
    shown = capsys.readouterr().out
    assert shown.startswith("The run collapsed at step 4")
    assert "There is no good checkpoint: those up to step 2 were deleted" in shown
    assert "collapsed at step 4, finished" in shown


@pytest.mark.parametrize("entropy", [3.0, pytest.param(0.8, marks=pytest.mark.system)])
def test_warnings_that_follow_from_a_collapse_are_left_out(rlx, small, monkeypatch, entropy):
    """Where entropy stays as it was, only the tasks have become too hard, and the warnings are right."""
    after = NOISE | {
        "train/entropy": entropy,
        "train/truncated": 1,
        "train/groups_uniform": 1,
        "train/staleness_max": 0,
    }
    monkeypatch.setattr("rlx.trainers.learner.training_metrics", lambda _, step: after if step else after | GOOD)
    for text in (rlx(*small, "run.steps=5"), Path("run/report.html").read_text()):
        assert ("The run collapsed at step 2" in text) == ("none was saved before" in text) == (entropy == 3)
        assert ("of answers are truncated" in text) == ("get the same reward" in text) == (entropy != 3)


def test_the_reward_collapses_while_the_losses_fall():
    rows, saved = validated([80, 80, 0, 0, 80], row={})
    rows = [row | dict.fromkeys(("train/loss", "val/loss"), 0.7 - 0.1 * row["step"]) for row in rows]
    assert collapse(rows[:2], saved) is None
    detector = CollapseDetector(saved, rows[:4])
    assert (detector.collapse.step, detector.step_to_keep) == (3, 2)
    assert detector.collapse.evidence == ("val/reward fell from 0.800 at step 2 to 0.000 at step 3",)
    assert collapse(rows, saved) is None
