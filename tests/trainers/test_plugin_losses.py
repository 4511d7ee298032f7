"""Losses of the user's own and the entropy bonus, in whole runs. The worked examples are taken from the manual."""

import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from rlx.config.schema import flatten
from tests.support.gradients import OBSERVED, Objective, clipped, k3, replay
from tests.support.masked import save_masked
from tests.support.runs import ROOT, metrics, named

matrix = partial(pytest.param, marks=pytest.mark.matrix)


@pytest.fixture(autouse=True)
def _forget_the_users_modules(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)  # before the folders of earlier tests
    yield
    for name in ("losses", "helper"):
        sys.modules.pop(name, None)


def worked_example(title):
    """Saves the code of this section of the manual, and returns its settings as arguments."""
    section = (ROOT / "docs/extending.md").read_text().partition(f"## {title}\n")[2].partition("\n## ")[0]
    code, settings = (re.search(rf"```{kind}\n(.*?)```", section, re.DOTALL)[1] for kind in ("python", "yaml"))
    assert len(code.splitlines()) < 20
    assert not re.search(r"rlx\.[a-z_]", code)
    settings = flatten(yaml.safe_load(settings))
    path = settings.get("algorithm.loss") or settings["algorithm.advantage"]
    Path(f"{path.partition('.')[0]}.py").write_text(code)
    return [f"{key}={value}" for key, value in settings.items()]


def gate(episode, t):
    tau = 1.0 if episode.advantage > 0 else 1.1
    return tau, 1 / (1 + torch.exp(-tau * (torch.exp(episode.logprobs[t] - episode.old[t]) - 1)))


def sapo(episode, t):
    tau, opening = gate(episode, t)
    return -4 / tau * opening * episode.advantage


def is_uncertain(episode, t):
    return bool(episode.entropy[t].item() >= np.quantile(episode.entropy.tolist(), 0.75))


# For each case: the manual's section or else arguments, the plain objective, and the plain value of metrics at a token.
CASES = {
    "sapo": (
        "SAPO",
        Objective(sapo, sequence_mean=True),
        {"train/loss/gate_slope": lambda *token: 4 * gate(*token)[1] * (1 - gate(*token)[1])},
    ),
    "high_entropy": (
        "Training on high-entropy tokens",
        Objective(lambda *token: clipped(*token) * is_uncertain(*token)),
        {"train/loss/chosen": is_uncertain},
    ),
    "entropy_coef": (
        ["algorithm.entropy_coef=0.3"],
        Objective(lambda episode, t: clipped(episode, t) - 0.3 * episode.entropy[t]),
        {"train/policy_entropy": lambda episode, t: episode.entropy[t]},
    ),
}
LAYOUTS = {
    "fsdp-1": [],
    "fsdp-2": ["policy.workers=2", "generation.replicas=1"],
    "megatron-1": ["policy=megatron"],
    "megatron-2": ["policy=megatron", "policy.workers=2", "generation.replicas=1"],
}


def mean_over_tokens(value, episodes):
    with torch.no_grad():
        return np.mean([float(value(episode, t)) for episode in episodes for t in range(len(episode.old))])


@pytest.mark.parametrize(
    ("case", "layout"),
    [(pytest.param if layout == "fsdp-1" else matrix)(case, layout) for case in CASES for layout in LAYOUTS],
)
def test_the_gradient_is_the_plain_one(rlx, small, tiny, case, layout):
    settings, objective, figures = CASES[case]
    rlx(*small, *(worked_example(settings) if isinstance(settings, str) else settings), *OBSERVED, *LAYOUTS[layout])
    error, episodes = replay(tiny(), objective)
    print(f"{case} {layout}: relative error {error:.1e}")
    assert error < 1e-4
    for name, value in figures.items():
        assert metrics("run")[-1][name] == pytest.approx(mean_over_tokens(value, episodes), rel=1e-4)


EVERY_INPUT = """
def loss(inputs, weight):
    assert inputs.logprobs.requires_grad and inputs.entropy.requires_grad and not inputs.old_logprobs.requires_grad
    gap = (inputs.old_logprobs - inputs.sampler_logprobs).abs()
    figures = {"gap": gap, "grad_norm": 7, "mean": inputs.entropy.mean()}
    figures["reference"] = inputs.reference_logprobs.clone()
    if (inputs.advantages > 0).any():
        figures["sometimes"] = 3.0
    losses = weight * (inputs.logprobs - inputs.old_logprobs - 1) ** 2 + inputs.entropy.square()
    inputs.old_logprobs.zero_(), inputs.reference_logprobs.zero_()
    return losses, figures
"""


def test_rlx_adds_its_terms_and_logs_the_figures_as_means_over_tokens(rlx, small, tiny, on_device):
    Path("losses.py").write_text(EVERY_INPUT)
    own = ["algorithm.loss=losses.loss", "algorithm.loss_args.weight=2", "model.dtype=float32", on_device]
    terms = ["algorithm.kl_coef=0.5", "algorithm.entropy_coef=0.1", "algorithm.importance_correction=tis"]
    assert "losses.loss(weight=2) loss" in rlx(*small, *OBSERVED, *own, *terms)

    def token_loss(episode, t):
        own = 2 * (episode.logprobs[t] - episode.old[t] - 1) ** 2 + episode.entropy[t] ** 2
        return own + 0.5 * k3(episode, t) - 0.1 * episode.entropy[t]

    error, episodes = replay(tiny(), Objective(token_loss))
    assert error < 1e-4
    [row] = metrics("run")
    assert row["train/loss/gap"] < 1e-5
    assert (row["train/loss/grad_norm"], row["train/loss/sometimes"]) == (7, 3)
    assert row["train/grad_norm"] != 7
    assert row["train/loss/mean"] == pytest.approx(mean_over_tokens(lambda e, t: e.entropy[t], episodes), rel=1e-4)
    assert row["train/loss/reference"] == pytest.approx(mean_over_tokens(lambda e, t: e.reference[t], episodes))


@pytest.mark.matrix
def test_the_entropy_bonus_trains_on_equal_rewards_also_in_a_masked_model(rlx, small):
    bonus = ["algorithm.entropy_coef=1", "env.reward=tests.support.rewards.zero", "run.steps=1"]
    masked = [*small, f"model.name={save_masked(Path('bert'), 'bert')}", "algorithm=just_grpo"]
    rlx(*masked, *bonus)
    [row] = metrics("run")
    assert row["train/grad_norm"] > 0
    assert row["train/loss"] == pytest.approx(-row["train/policy_entropy"])
    assert "trained in separate passes" in rlx(*masked, "algorithm.loss=losses.loss", "dry_run=true", status=2)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("algorithm.loss=cliped", "Did you mean clipped?"),
        ("algorithm.loss=losses.lost", "losses has no function or class lost"),
        ("algorithm.loss_args.wieght=1", "algorithm.loss_args.wieght: losses.loss has no such argument"),
        ("algorithm.dual_clip=3", "algorithm.dual_clip does not apply"),
    ],
)
def test_a_dry_run_refuses_a_wrong_setting(rlx, small, argument, message):
    Path("losses.py").write_text("def loss(inputs, weight=1): ...")
    assert message in rlx(*small, "algorithm.loss=losses.loss", argument, "dry_run=true", status=2)


@pytest.mark.parametrize("layout", ["fsdp-2", "megatron-2"])
@pytest.mark.parametrize("failing", ["'1'", "'01'"])
@pytest.mark.matrix
def test_a_fault_on_some_ranks_ends_the_run_without_a_restart(rlx, small, layout, failing):
    code = f"import os\ndef loss(inputs):\n    return inputs.logprobs * (0 / (os.environ['RANK'] not in {failing}))"
    Path("losses.py").write_text(code)
    output = rlx(*small, *LAYOUTS[layout], "algorithm.loss=losses.loss", status=2)
    assert re.search(r"algorithm.loss=losses.loss raised ZeroDivisionError: .*losses.py, line 3", output)
    assert "restart" not in output


@pytest.mark.parametrize("cluster", [matrix("local"), matrix("ray")])
def test_the_ranks_get_the_code_as_it_was_at_the_start_also_after_a_restart(child, small, cluster):
    """The loss imports its helper only when it is called."""
    code = "def loss(inputs):\n    import helper\n    return inputs.logprobs, {'own': 1, 'helper': helper.VERSION}"
    Path("losses.py").write_text(code)
    Path("helper.py").write_text("VERSION = 1")
    sizes = ["policy.workers=2", "run.steps=100000", "checkpoint.every=1"]
    run = child(*small, f"cluster={cluster}", *sizes, "algorithm.loss=losses.loss")
    run.wait_until(Path("run/run.json").exists)
    Path("losses.py").write_text(code.replace("1", "22"))
    Path("helper.py").write_text("VERSION = 22")
    run.wait_until(lambda: len(metrics("run")) > 2, seconds=400)
    named(run.pid, "training rank")[0].kill()
    done = len(metrics("run"))
    run.wait_until(lambda: len(metrics("run")) > done + 2, seconds=400)
    assert {(row["train/loss/own"], row["train/loss/helper"]) for row in metrics("run")} == {(1, 1)}
