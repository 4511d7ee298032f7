from pathlib import Path

import numpy as np
import pytest
import torch

from rlx.api.call import Call
from rlx.api.translation import translate
from rlx.config import compose


def call_of(recipe=None, overrides=None, function="train", **objects):
    keywords = ("model", "data", "validation", "reward", "env", "loss", "advantage", "callbacks")
    return Call(function, recipe, overrides, *map(objects.get, keywords))


def config_of(*args, **objects):
    return compose.load_config(translate(call_of(*args, **objects)).arguments)


def score(completion, row):
    return 0.0


def test_values_arrive_as_they_were_written():
    texts = ["1.10", "null", "true", 'it\'s "so", [a]=b', "\\boxed{}\n\t", "ends in \\", " é ", "{prompt}"]
    variables = {"a b": [1, None, {"c:d": 2.5}], "flag": False}
    overrides = {
        "generation.stop": tuple(texts),
        "model.chat_template_kwargs": variables,
        "optim": {"lr": np.float64(3e-7), "max_grad_norm": None},
        "run.dir": Path("a=1,b/c"),
        "algorithm": "dapo",
        "logger": None,
    }
    config = config_of("quickstart", overrides)
    assert (config.generation.stop, config.model.chat_template_kwargs) == (texts, variables)
    assert (config.optim.lr, config.optim.max_grad_norm, config.run.dir) == (3e-7, None, "a=1,b/c")
    assert config.algorithm_choice == "dapo"


def test_a_class_of_a_library_is_named_by_its_path():
    assert translate(call_of(None, {"optim._target_": torch.optim.SGD})).arguments == [
        'optim._target_="torch.optim.sgd.SGD"'
    ]


@pytest.mark.parametrize(
    ("recipe", "objects", "env", "env_reward", "weights"),
    [
        (None, {"data": [{}], "reward": score}, "FunctionEnv", "rlx.given.reward", {}),
        (None, {"data": [{}], "reward": [score, score]}, "PromptsEnv", None, {"score": 1, "score_2": 1}),
        ("quickstart", {"reward": score}, "MathEnv", None, {"score": 1, "env": 0}),
        ("quickstart", {"data": [{}], "reward": "my.score"}, "FunctionEnv", "my.score", {}),
        ("grpo_tools", {"reward": score}, "ToolsEnv", "rlx.given.reward", {}),
        (None, {"env": "sudoku", "reward": {"mine": score}}, "SudokuEnv", None, {"mine": 1, "env": 0}),
    ],
)
def test_a_reward_takes_the_place_of_the_environments(recipe, objects, env, env_reward, weights):
    config = config_of(recipe, model="org/model", **objects)
    assert config.env._target_.endswith(env)
    assert getattr(config.env, "reward", None) == env_reward
    assert {name: entry.weight for name, entry in config.rewards.items()} == weights


def test_given_data_is_not_validated_or_evaluated_on_the_recipes_generated_tasks():
    assert config_of("quickstart").data.validation == "generated"
    assert config_of("quickstart", data=[{}]).data.validation is None
    assert config_of("quickstart", function="evaluate", data="generated").data.validation is None


def test_the_call_that_resumes_names_the_folder_and_holds_no_secret(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-1234567890abcdefghij")
    overrides = {"env.key": "sk-1234567890abcdefghij", "env.tools": [score]}
    assert call_of("quickstart", overrides, reward=score).to_resume("runs/a") == (
        "rlx.train('quickstart', {'env.key': '${oc.env:JUDGE_API_KEY}', 'env.tools': [...], 'run.dir': 'runs/a'}, "
        "reward=...)"
    )
