"""No key is added, no default changed and no class moved without a line that says what stored runs get."""

import json

import pytest

from rlx.config.history import CHANGES, Added, Changed, Moved
from rlx.config.identity import differences
from tests.stored_runs.defaults import RECORDED, current_defaults, missing_lines


def test_every_change_to_the_config_says_what_stored_runs_get():
    missing = sorted(set(missing_lines(json.loads(RECORDED.read_text()), current_defaults())))
    assert not missing, "Append to CHANGES in src/rlx/config/history.py:\n" + "\n".join(missing)


@pytest.mark.parametrize(
    ("name", "key", "value", "line"),
    [
        ("algorithm=ppo", "algorithm.bonus", 0.5, Added("algorithm.bonus", 0.5, earlier=0.0)),
        ("a reward", "rewards.NAME.strict", True, Added("rewards.strict", True, earlier=False)),
        ("every run", "optim.beta2", 0.5, Changed("optim.beta2", 0.5, earlier=0.999)),
        ("algorithm=dapo", "algorithm.clip_high", 0.5, Changed("algorithm.clip_high", 0.5, earlier=0.28)),
        ("recipe=quickstart", "optim.lr", 0.5, Changed("optim.lr", 0.5, earlier=1e-5, in_recipe=True)),
        ("env=sudoku", "env._target_", "rlx.puzzles.Env", Moved("rlx.envs.sudoku.SudokuEnv", "rlx.puzzles.Env")),
    ],
)
def test_that_check_asks_for_the_line_and_is_content_with_it(name, key, value, line, append_to_history):
    recorded = json.loads(RECORDED.read_text())
    recorded = {name: {"version": len(CHANGES), "values": recorded[name]["values"]}}
    current = {name: recorded[name]["values"] | {key: value}}
    earlier_lines = set(missing_lines(recorded, {name: recorded[name]["values"]}))
    [missing] = set(missing_lines(recorded, current)) - earlier_lines
    assert missing.startswith(f"{type(line).__name__}({next(iter(vars(line).values()))!r}")
    append_to_history(line)
    assert set(missing_lines(recorded, current)) <= earlier_lines


@pytest.fixture
def append_to_history():
    length = len(CHANGES)
    yield CHANGES.append
    del CHANGES[length:]


def test_two_options_that_shared_a_class_are_told_apart():
    stored = {"algorithm._target_": "rlx.trainers.rl.RLTrainer"}
    assert not list(differences(stored, {"algorithm": "grpo"}))
    assert list(differences(stored, {"algorithm": "ppo"})) == ["algorithm: grpo -> ppo"]
    masked = {"algorithm.prompt_mask": 0.15}
    assert not list(differences(stored | masked, {"algorithm": "diffu_grpo"} | masked))


def test_a_class_of_the_users_is_compared_by_its_path():
    assert list(differences({"env._target_": "mine.A"}, {"env._target_": "mine.B"})) == [
        "env._target_: mine.A -> mine.B"
    ]


def test_code_that_another_python_printed_is_the_same_code():
    stored = {"reward code": "text = f\"{row['n']}\"\nfor (a, b) in pairs:\n    pass"}
    assert not list(differences(stored, {"reward code": "text = f'{row[\"n\"]}'\nfor a, b in pairs:\n    pass"}))
    assert list(differences(stored, {"reward code": "text = f'{row[\"m\"]}'\nfor a, b in pairs:\n    pass"}))
