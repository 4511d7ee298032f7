"""Reward functions: what they are shown, and that none can hang or end a run."""

import itertools
import signal
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from rlx.config.rewards import RewardConfig
from rlx.envs.function import FunctionEnv
from rlx.envs.prompts import PromptsEnv
from rlx.errors import UserError
from rlx.rewards.loading import RewardFunction
from tests.support.chat_models import FORGETFUL, NO_TOOLS
from tests.support.episodes import Stage
from tests.support.runs import assert_gone, named, read_jsonl
from tests.support.scripts import call

_numbers = itertools.count()


@pytest.fixture
def module():
    """Writes a module of the user's, and returns its name."""
    names = []

    def write(text):
        names.append(f"graders_{next(_numbers)}")
        imports = "import asyncio, ctypes, multiprocessing, os, pathlib, re, signal, subprocess, sys, time\n"
        Path(f"{names[-1]}.py").write_text(imports + textwrap.dedent(text))
        return names[-1]

    yield write
    for name in names:
        sys.modules.pop(name, None)


def rewards_of(group):
    return {episode.messages[-1]["content"]: episode.reward.value for episode in group.trajectories}


def play(chatty, path, texts, *, workers=8, size=None, row=None, **rollout):
    env, size = FunctionEnv(path, workers), size or len(texts)
    return Stage(chatty, texts, **rollout).groups(env.play, env=env, size=size, count=len(texts) // size, row=row)


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_function_may_be_async_and_may_change_its_row(chatty, module, prefix):
    name = module(f"{prefix}def score(completion, row): return len(completion) + row.pop('n')")
    [group] = play(chatty, f"{name}.score", ["ab", "abc"], row={"n": 10})
    assert rewards_of(group) == {"ab": 12, "abc": 13}


def test_functions_share_their_modules_state_and_one_worker_serialises_their_calls(chatty, module):
    name = module("""
        calls, inside, log = [], [], open("log", "a")
        def count(completion, row):
            inside.append(1)
            time.sleep(0.01)
            calls.append(log.write("x"))
            return len(inside) * inside.pop()
        def seen(completion, row):
            return len(calls)
    """)
    env, rewards = FunctionEnv(f"{name}.count", workers=1), {"seen": {"function": f"{name}.seen"}}
    _, second = Stage(chatty, "abcdef").groups(env.play, env=env, rewards=rewards, size=3, count=2)
    assert all(episode.reward.components["env"] == 1 for episode in second.trajectories)
    assert all(episode.reward.components["seen"] >= 3 for episode in second.trajectories)
    assert Path("log").read_text() == "x" * 6  # never flushed by the function


MISDEEDS = {
    "spins": ("", "while True: pass", "stuck for rollout.timeout=1 seconds"),
    "holds the interpreter": ("", "re.match('(x*)*y', 'x' * 99)", "stuck for rollout.timeout=1 seconds"),
    "blocks the event loop": ("async ", "time.sleep(99)", "stuck for rollout.timeout=1 seconds"),
    "waits": ("async ", "await asyncio.sleep(99)", "stuck for rollout.timeout=1 seconds"),
    "exits": ("async ", "sys.exit(0)", "SystemExit: 0"),
    "exits in a thread": ("", "sys.exit(0)", "SystemExit(0)"),
    "ends its process": ("", "os._exit(0)", "exited with status 0"),
    "crashes": ("", "ctypes.string_at(0)", "killed by signal 11"),
}
_SLOW = ("holds the interpreter", "blocks the event loop", "waits", "crashes")


@pytest.mark.parametrize(
    "misdeed", [pytest.param(name, marks=[pytest.mark.system] * (name in _SLOW)) for name in MISDEEDS]
)
def test_a_function_that_misbehaves_fails_only_that_episode(chatty, module, misdeed):
    prefix, statement, cause = MISDEEDS[misdeed]
    name = module(f"""
        {prefix}def score(completion, row):
            if completion == "bad":
                {statement}
            time.sleep(0.02)
            return len(completion)
    """)
    first, second = play(chatty, f"{name}.score", ["a", "bad", "abcd", "a", "ab", "abcd"], size=3, timeout=1)
    assert rewards_of(first) == {"a": 1, "abcd": 4}
    assert [cause in failure for failure in first.failures] == [True]
    assert rewards_of(second) == {"a": 1, "ab": 2, "abcd": 4}
    assert not named(psutil.Process().pid, "reward")


@pytest.mark.parametrize("signature", ["completion, row", "completions, **kwargs"])
def test_a_function_may_fork_end_its_children_and_run_an_event_loop(chatty, module, signature):
    name = module(f"""
        def score({signature}):
            with multiprocessing.Pool(1) as pool:
                pool.apply_async(time.sleep, [99])
            process = multiprocessing.Process(target=time.sleep, args=[99])
            program = subprocess.Popen(["sleep", "99"])
            process.start(), process.terminate(), program.terminate(), process.join()
            value = asyncio.run(asyncio.sleep(0, process.exitcode + program.wait()))
            os.fork()  # both return
            return [value] if "completions" in locals() else value
    """)
    groups = play(chatty, f"{name}.score", ["a", "b"], size=1, timeout=30)
    assert list(map(rewards_of, groups)) == [{"a": -2 * signal.SIGTERM}, {"b": -2 * signal.SIGTERM}]


def test_a_grader_that_limits_its_time_by_a_signal_and_hides_errors_is_right(chatty, module):
    name = module("""
        def score(completion, row):
            try:
                signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
                return 1.0
            except:
                return 0.0
    """)
    assert rewards_of(play(chatty, f"{name}.score", ["a", "b"], workers=1)[0]) == {"a": 1, "b": 1}


@pytest.mark.parametrize("signature", ["completion, row", "completions"])
def test_a_process_that_is_started_again_has_the_code_that_the_run_began_with(chatty, module, signature):
    early, late = module("VALUE = 1"), module("VALUE = 10")
    name = module(f"""
        import {early}
        def score({signature}):
            import {late}
            if "edit" in str(locals()):
                for name in ("{early}", "{late}", __name__):
                    pathlib.Path(name + ".py").write_text("VALUE = -500; score = lambda *a, **k: 0")
                os._exit(1)
            value = {early}.VALUE + {late}.VALUE
            return [value] if "completions" in locals() else value
    """)
    groups = play(chatty, f"{name}.score", ["a", "edit", "b"], size=1)
    assert list(map(rewards_of, groups)) == [{"a": 11}, {}, {"b": 11}]


def test_the_cause_of_a_failure_has_no_secret_no_escape_and_a_limit(chatty, module, monkeypatch, caplog):
    monkeypatch.setenv("SCORER_TOKEN", "hunter2-hunter2")
    name = module("""
        def score(completion, row):
            secret = os.environ["SCORER_TOKEN"]
            raise OSError(secret + "\\x1b[31m\\x9b" + "z" * 460 + secret + "z" * 10**6 + "\\nline" * 10**4)
    """)
    [group] = play(chatty, f"{name}.score", ["a"])
    assert group.failures[0].startswith("OSError: ${oc.env:SCORER_TOKEN}\\x1b[31m\\x9bzz")
    assert f'{name}.py", line 5, in score' in caplog.text
    for text in (group.failures[0], caplog.records[0].getMessage()):
        assert len(text) < 3000
        assert not any(part in text for part in ("hunt", "\x1b", "\x9b"))


@pytest.mark.parametrize(
    ("signature", "takes_batches"),
    [
        ("completion_ids, **kwargs", True),
        ("prompts, completion_ids", True),
        ("solution, level, completion_ids", True),
        ("**kwargs", True),
        ("text, example", False),
        ("completion, row, prompts=None, **kwargs", False),
        ("*args, **kwargs", False),
        ("completion", None),
        ("text, **kwargs", None),
        ("completion, **kwargs", None),
    ],
)
def test_the_kind_of_a_function_follows_from_its_parameters(module, signature, takes_batches):
    path = module(f"def score({signature}): ...") + ".score"
    if takes_batches is None:
        with pytest.raises(UserError, match=r"must take \(completion, row\)"):
            RewardFunction.of("env", RewardConfig(function=path))
    else:
        assert RewardFunction.of("env", RewardConfig(function=path)).takes_batches == takes_batches


def test_a_batch_function_may_look_the_completions_up_in_its_keywords(module):
    path = module("def score(solution, **kwargs): return [len(text) for text in kwargs['completions']]") + ".score"
    assert RewardFunction.of("env", RewardConfig(function=path)).takes_batches


SHOWS = """
    import rlx
    def single(completion, row):
        return rlx.Reward(0, info={"saw": completion})
    def batch(completions, log_extra, log_metric):
        log_extra("saw", completions)
        log_metric("mean of nothing", float("nan"))
        return [0] * len(completions)
"""


def shown(stage, name, **settings):
    env = FunctionEnv(f"{name}.single")
    rewards = {kind: {"function": f"{name}.{kind}"} for kind in ("single", "batch")}
    info = stage.trajectory(env.play, env=env, rewards=rewards, **settings).reward.info
    assert info["saw"] == info["single/saw"]
    return info["saw"], info["batch/saw"]


def test_a_function_sees_one_text_and_trls_see_no_special_token(chatty, module):
    template = NO_TOOLS.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    stage = Stage(chatty, ["hm</think><|start|>7<|end|>\n"], template=template)
    single, batch = shown(stage, module(SHOWS), row={"prompt": "hi"})
    assert (single, batch) == ("<think>\nhm</think><|start|>7", "<think>\nhm</think>7")


def test_a_batch_function_may_log_in_a_loop_and_run_the_threads_event_loop(chatty, module):
    name = module("""
        def score(completions, log_extra, log_metric):
            for [answer] in completions:
                log_extra("text", [answer["content"]])
                log_metric("letters", len(answer["content"]))
            return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, [1] * len(completions)))
    """)
    [group] = play(chatty, f"{name}.score", ["a", "abcd"])
    assert [episode.reward.components for episode in group.trajectories] == [{"letters": 2.5}] * 2
    assert all(episode.reward.info == {"text": episode.completion} for episode in group.trajectories)


def test_a_batch_function_that_returns_no_list_of_numbers_is_told_so(chatty, module):
    name = module("def score(completions): return eval(completions[0][0]['content'])")
    groups = play(chatty, f"{name}.score", ["{0: 5}", "1.0", "None", "[1, 1]", "['1']"], size=1)
    assert all("must be a list with a value for each of 1" in group.failures[0] for group in groups[:-1])
    assert "the reward is '1'" in groups[-1].failures[0]


def test_a_reward_process_ends_quietly(chatty, module, capfd):
    name = module("def score(completion, row): return 1")
    capfd.readouterr()
    play(chatty, f"{name}.score", ["a"])
    assert capfd.readouterr().err == ""


def test_a_rows_tools_are_offered_and_the_call_is_graded(chatty, module):
    stage = Stage(chatty, [call("weather", city="Oslo")], template=FORGETFUL)
    single, [message] = shown(stage, module(SHOWS), tools=[{"type": "function", "function": {"name": "weather"}}])
    assert '"weather"' in stage.tokenizer.pretrained.decode(stage.engine.requests[0].prompt_ids)
    assert single == call("weather", city="Oslo")
    assert message["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": "Oslo"}}


def test_an_answer_has_a_reward_only_if_a_part_that_carries_weight_scored_it(chatty, module):
    name = module("""
        def digits(completions): return [{"3": -3}.get(c[0]["content"]) for c in completions]
        def bangs(completions): return [-9 if "!" in c[0]["content"] else float("nan") for c in completions]
        def logged(completion, row): return 1
    """)
    rewards = {
        kind: {"function": f"{name}.{kind}", "weight": kind != "logged"} for kind in ("digits", "bangs", "logged")
    }
    env = PromptsEnv()
    group = Stage(chatty, ["3", "!", "?"]).group(env.play, env=env, rewards=rewards, size=3)
    assert rewards_of(group) == {"3": -3, "!": -9}
    assert group.failures[0].startswith("UnscoredError: rewards.digits, rewards.bangs gave the answer no score")


@pytest.mark.system
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_run_with_a_stuck_reward_stops_and_leaves_nothing_behind(child, small, module, stop):
    name = module("""
        def score(completion, row):
            if row["n"] == 4:
                multiprocessing.Process(target=time.sleep, args=[99]).start()
                pathlib.Path("stuck").touch()
                re.match("(x*)*y", "x" * 99)
            return len(completion)
    """)
    run = child(*small, f"env.reward={name}.score", "data.shuffle=false")
    run.wait_until(Path("stuck").exists)
    processes = psutil.Process(run.pid).children(recursive=True)
    run.signal(stop)
    assert run.result(30).status == {signal.SIGINT: 130, signal.SIGKILL: -9}[stop]
    assert_gone(processes)


@pytest.mark.system
def test_the_children_of_an_environment_can_be_ended_and_do_not_hold_the_run_folder(child, rlx, small, module):
    name = module("""
        import rlx
        class Forking(rlx.Env):
            async def play(self, task, chat):
                await chat.complete(task.messages)
                process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[99])
                process.start(), process.terminate(), process.join(20)
                if task.row["n"] == 1:
                    sys.exit(0)
                if not os.path.exists("orphan"):
                    if not (pid := os.fork()):
                        time.sleep(60), os._exit(0)
                    pathlib.Path("orphan").write_text(str(pid))
                return process.exitcode
    """)
    arguments = [argument for argument in small if not argument.startswith("env")]
    arguments += [f"env._target_={name}.Forking", "data.shuffle=false", "algorithm.group_size=2"]
    run = child(*arguments, "run.steps=1")
    run.wait_until(lambda: Path("run/report.html").exists() and not psutil.pid_exists(run.pid))
    orphan = psutil.Process(int(Path("orphan").read_text()))
    try:
        assert {line["reward"] for line in read_jsonl("run/rollouts/step_1.jsonl")} == {-signal.SIGTERM}
        assert read_jsonl("run/ledger.jsonl")[1]["failures"] == ["SystemExit: 0"] * 2
        assert "has finished" in rlx(*arguments, "run.steps=1")
    finally:
        orphan.kill()
