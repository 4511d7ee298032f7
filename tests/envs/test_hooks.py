"""on_step and the state of environments, without a run."""

import asyncio
from collections import Counter

import numpy as np
import pytest

from rlx import Env
from rlx.config.schema import Config
from rlx.config.sections import RolloutConfig, SourceConfig
from rlx.envs.hooks import EnvHooks
from rlx.errors import UserError
from rlx.records import Group, Reward, Task, Trajectory


class Plain(Env):
    async def play(self, task, chat):
        raise NotImplementedError


class Keeper(Plain):
    def __init__(self, state=None, returns=None):
        self.state, self.returns, self.heard = state, returns, []

    def on_step(self, step, groups):
        self.heard.append((step, [(group.task.id, group.rewards, group.lengths) for group in groups]))
        return self.returns

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def hooks_of(env, earlier=None, **rollout):
    return EnvHooks(Config(rollout=RolloutConfig(**rollout)), {}, env, earlier)


def group(source, outcome="scored"):
    tokens = np.zeros(3, np.float32)
    trajectories = [Trajectory([], tokens, tokens, [], 1, "stop", Reward(0.5))] * (outcome != "skipped")
    return Group(Task(f"{source} {outcome}", source, [], None, {}, "here"), 0, outcome, trajectories)


def test_each_environment_of_a_mixture_hears_once_of_its_own_groups():
    shared, own, idle = Keeper({"a": 1}, {"level": 1}), Keeper({"b": 2}, {"level": np.float32(2)}), Keeper({})
    config = Config()
    config.data.sources = {"x": SourceConfig(), "y": SourceConfig(env="own"), "z": SourceConfig(env="idle")}
    hooks = EnvHooks(config, {"x": shared, "y": own, "z": idle}, shared)
    groups = [group("x"), group("y", "filtered"), group("y", "skipped"), group("keeper")]
    assert asyncio.run(hooks.on_step(7, groups)) == {"env/level": 1, "env/y/level": 2}
    assert shared.heard == [(7, [("x scored", [0.5], [3]), ("keeper scored", [0.5], [3])])]
    assert (own.heard, idle.heard) == ([(7, [("y filtered", [0.5], [3])])], [(7, [])])
    assert hooks.state() == {"env": {"a": 1}, "env/y": {"b": 2}, "env/z": {}}


def holding_itself():
    state = {}
    state["again"] = state
    return state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"rates": {3: 0.5}}, r"state\['rates'\] has the key 3, of type int"),
        ({"recent": [1, (2, 3)]}, r"state\['recent'\]\[1\] is of type tuple"),
        ({"seen": {1}}, "of type set"),
        ({"mean": np.float32(1)}, "of type float32"),
        (holding_itself(), "holds itself"),
    ],
)
def test_state_that_json_would_change_is_refused_by_the_dry_run(state, message):
    with pytest.raises(UserError, match=f"Keeper.state_dict .*{message}"):
        hooks_of(Keeper(state)).check()


def test_saved_state_is_an_equal_copy_both_ways():
    env = Keeper({"counts": Counter("zzy"), "best": float("-inf"), "mean": np.float64(0.1), "large": 2**70})
    saved, resumed = hooks_of(env).state(), Keeper({})
    hooks_of(resumed).restore(saved, step=3)
    assert resumed.state == env.state
    env.state["counts"]["z"] = resumed.state["counts"]["z"] = 9
    assert saved["env"]["counts"] == {"z": 2, "y": 1}


def test_an_instance_that_outlives_a_restart_at_step_0_gets_its_first_state_back():
    env = Keeper({"level": 0})
    first = hooks_of(env)
    first.restore({}, step=0)
    env.state["level"] = 5
    hooks_of(env, earlier=first).restore({}, step=0)
    assert env.state == {"level": 0}


def test_state_that_is_missing_or_left_over_is_named(caplog):
    hooks_of(Keeper({})).restore({}, step=3)
    hooks_of(Plain()).restore({"env": {}}, step=3)
    assert "no state for Keeper" in caplog.text
    assert "now has no load_state_dict" in caplog.text


async def later(self):
    return {}


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"state_dict": lambda self: {}}, "Mine has no load_state_dict"),
        ({"load_state_dict": lambda self, state: None}, "Mine has no state_dict"),
        ({"state_dict": later}, "Use a plain def"),
        ({"on_step": lambda self, groups: None}, r"as on_step\(self, step, groups\)"),
    ],
)
def test_hooks_that_cannot_work_are_refused(methods, message):
    with pytest.raises(UserError, match=message):
        hooks_of(type("Mine", (Plain,), methods)())


@pytest.mark.parametrize("returned", [True, {"level": "high"}, {"level": float("nan")}, {"level": np.zeros(2)}, {1: 1}])
def test_what_on_step_returns_must_be_metrics(returned):
    with pytest.raises(UserError, match="names to finite numbers"):
        asyncio.run(hooks_of(Keeper({}, returned)).on_step(1, []))


@pytest.mark.parametrize(
    ("on_step", "message"),
    [(lambda *_: asyncio.Event().wait(), "did not return within"), (lambda *_: 1 / 0, "raised ZeroDivisionError")],
)
def test_an_on_step_that_hangs_or_raises_ends_the_run(on_step, message):
    with pytest.raises(UserError, match=f"Mine.on_step {message}"):
        asyncio.run(hooks_of(type("Mine", (Plain,), {"on_step": on_step})(), timeout=0.05).on_step(1, []))
