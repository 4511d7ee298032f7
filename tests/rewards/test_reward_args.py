"""`env.reward_args` and `rewards.NAME.args`."""

import pytest

from tests.support.runs import metrics, read_jsonl

REWARDS = "tests.support.rewards"


@pytest.mark.matrix
def test_arguments_are_swept_and_count_in_a_resume(rlx, small):
    keys = [
        f"env.reward={REWARDS}.scaled",
        "env.reward_args.scale=2",
        f"rewards.b.function={REWARDS}.batch_with_bonus",
        "run.steps=1",
    ]
    rlx("-m", *small, *keys, "rewards.b.args.n=10", "rewards.b.args.bonus=1,2", "data.shuffle=false")
    for bonus in (1, 2):
        [row] = metrics(f"run/rewards.b.args.bonus={bonus}")
        assert (row["train/reward/env"], row["train/reward/b"]) == (2, 10 + bonus)
    again = [*small, *keys, "rewards.b.args={n:10,bonus:1}", "data.shuffle=false", "run.steps=2"]
    output = rlx(*again, "run.dir=run/rewards.b.args.bonus=2", "env.reward_args.offset=1", status=2)
    assert "rewards.b.args.bonus: 2 -> 1" in output
    assert "env.reward_args.offset: None -> 1" in output


@pytest.mark.system
def test_two_sources_call_one_function_with_their_own_arguments(rlx, small):
    sources = [
        f"data.sources.x{n}={{train:train.jsonl,env:{{kind:function,reward:{REWARDS}.scaled,reward_args:{{scale:0,offset:{n}}}}}}}"
        for n in (1, 2)
    ]
    rlx(*small, "data.train=null", *sources, "run.steps=1")
    assert {(line["env"], line["reward"]) for line in read_jsonl("run/rollouts/step_1.jsonl")} == {("x1", 1), ("x2", 2)}


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        (f"env.reward={REWARDS}.scaled env.reward_args.scael=1", 2, "has no such argument. Did you mean scale?"),
        (f"env.reward={REWARDS}.scaled", 2, "Give further arguments in env.reward_args"),
        (f"env.reward={REWARDS}.scaled env.reward_args.row=1", 2, "rlx passes row"),
        (
            f"rewards.a.function={REWARDS}.batch_with_bonus rewards.a.args.bonsu=1",
            0,
            "goes to its **kwargs. Did you mean bonus?",
        ),
        (f"rewards.a.function={REWARDS}.batch_by_name rewards.a.args.x=1", 0, "goes to its **kwargs"),
        ("rewards.env.args.scale=1", 2, "Use env.reward_args"),
        ("env=tools env.reward=null env.reward_args.scale=1", 2, "env.reward, which is not set"),
    ],
)
def test_the_dry_run_checks_them(rlx, small, overrides, status, message):
    assert message in rlx(*small, *overrides.split(), "dry_run=true", status=status)
