import asyncio
import functools
import math
import re
import signal
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

from rlx.config.diffusion import Diffusion
from rlx.config.engines import GenerationConfig
from rlx.config.sections import ModelConfig
from rlx.generation.torch.engine import TorchEngine
from rlx.models.canvas import MaskBuilder
from rlx.records import Request, Sampling
from tests.support import faults
from tests.support.masked import MASK, load_masked, plain_logprob, save_masked
from tests.support.models import relative_error
from tests.support.runs import ROOT, assert_same_run, metrics, read_jsonl, weights
from tests.support.stages import stage

BLOCKS = "generation.block_size=3 model.block_causal=true"


@pytest.fixture(scope="session")
def masked(tmp_path_factory):
    return functools.cache(lambda family="bert": save_masked(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", ""),
        ("own", "model.trust_remote_code=true"),
        ("modernbert", "generation.block_size=4 generation.steps_per_block=2 policy.micro_batch_tokens=50"),
        ("roberta", BLOCKS),
        ("bert", f"{BLOCKS} algorithm.train_fraction=0.5"),
        ("bert", "algorithm.train_fraction=0.25"),
        ("bert", "algorithm=diffu_grpo algorithm.prompt_mask=0"),
        pytest.param("bert", "policy.workers=2 policy.micro_batch_tokens=200", marks=pytest.mark.system),
        pytest.param("bert", f"policy.workers=2 {BLOCKS}", marks=[pytest.mark.system, pytest.mark.matrix]),
        pytest.param(
            "own", "policy.workers=2 model.trust_remote_code=true", marks=[pytest.mark.system, pytest.mark.matrix]
        ),
    ],
)
def test_the_gradient_is_that_of_one_plain_pass_for_each_token(rlx, small, masked, family, settings):
    # With so large an epsilon, AdamW's first step is minus the gradient.
    plain_sgd = ["optim.lr=1e9", "optim.eps=1e9", "optim.max_grad_norm=null", "run.steps=1", "run.save_tokens=true"]
    sizes = ["algorithm.prompts_per_step=2", "generation.temperature=0.7", f"model.name={masked(family)}"]
    rlx(*small, "algorithm=just_grpo", *plain_sgd, *sizes, *settings.split())
    given = dict(setting.split("=") for setting in settings.split())
    size, fraction = int(given.get("generation.block_size", 8)), float(given.get("algorithm.train_fraction", 1))
    at_once = 8 if "algorithm" in given else size // int(given.get("generation.steps_per_block", size))
    model, terms = load_masked(masked(family)), []
    for line in read_jsonl("run/rollouts/step_1.jsonl"):
        ids, mask = line["sequences"][0].values()
        prompt, answer, logprobs = ids[: mask.index(1)], ids[mask.index(1) :], []
        for place, token in enumerate(answer):
            canvas = (answer[: place - place % at_once] + [MASK] * 8)[:8]
            logprobs.append(plain_logprob(model, prompt, canvas, place, token, 0.7, size * (BLOCKS in settings)))
        for start in range(0, len(answer), size):
            block = sorted(logprobs[start : start + size])
            terms += [-line["advantage"] * logprob for logprob in block[: math.ceil(fraction * len(block))]]
    torch.stack(terms).mean().backward()

    before, after = dict(model.named_parameters()), dict(load_masked("run/model").named_parameters())
    found = torch.cat([(before[name] - after[name]).detach().flatten() for name in before])
    error = relative_error(found, torch.cat([parameter.grad.flatten() for parameter in before.values()]))
    [row] = metrics("run")
    print(f"gradient error {error:.1e}, gap {row['train/logprob_error']:.1e}")
    assert error < 1e-5
    assert row["train/logprob_error"] < 1e-5
    assert row["tokens/trained"] == len(terms)


def test_blocks_that_cannot_see_ahead_take_as_many_passes_whatever_the_length():
    builder, prompt = (
        MaskBuilder(Diffusion("exact", 70, 8, 4, block_causal=True), MASK, 99),
        np.arange(5, dtype=np.int32),
    )
    scoring_passes = list(builder.scoring_passes(prompt, np.ones(67, np.int32), np.ones(67, bool)))
    assert len(scoring_passes) == 4
    assert sorted(np.concatenate([scoring_pass.positions for scoring_pass in scoring_passes])) == list(range(67))


def test_the_prompts_masks_are_seeded():
    def masks(seed):
        builder = MaskBuilder(Diffusion("one_pass", 4, 4, 4, prompt_mask=0.15, seed=seed), MASK, 9999)
        [scoring_pass] = builder.scoring_passes(np.ones(2000, np.int32), np.ones(3, np.int32), np.ones(3, bool))
        return (scoring_pass.inputs.token_ids == MASK).tolist()

    assert masks(0) == masks(0) != masks(1)
    assert all(masks(0)[-4:])
    assert fmean(masks(0)[:-4]) == pytest.approx(0.15, abs=0.03)


def test_noised_scores_weigh_every_token_once_on_average():
    builder, totals = MaskBuilder(Diffusion("noised", 6, 6, 6), MASK, 99), np.zeros(6)
    for seed in range(2000):
        [scoring_pass] = builder.scoring_passes(np.ones(2, np.int32), np.ones(6, np.int32), np.ones(6, bool), seed)
        assert np.flatnonzero(scoring_pass.inputs.token_ids == MASK).tolist() == (2 + scoring_pass.positions).tolist()
        totals[scoring_pass.positions] += scoring_pass.weights
    assert totals / 2000 == pytest.approx(1, abs=0.1)


def test_decoding_by_confidence_follows_a_plain_loop(masked):
    model, prompt, canvas = load_masked(masked()), [1, 7, 8, 9], [MASK] * 10
    for start, counts in [(0, [2, 2]), (4, [2, 2]), (8, [2])]:  # the last block is short
        for count in counts:
            best = model(torch.tensor([prompt + canvas])).logits[0, 4:, :MASK].softmax(1).max(1)
            places = [place for place in range(start, min(start + 4, 10)) if canvas[place] == MASK]
            for place in sorted(places, key=lambda place: -best.values[place])[:count]:
                canvas[place] = best.indices[place].item()

    async def decode():
        context = {"model": ModelConfig(masked(), masked=True), "device": "cpu", "shared": None}
        engine = TorchEngine(GenerationConfig(), diffusion=Diffusion("exact", 10, 4, 2, by_confidence=True), **context)
        await engine.start()
        return await engine.generate(Request(np.array(prompt, np.int32), Sampling(10, 0.0), 0))

    assert asyncio.run(decode()).token_ids.tolist() == canvas


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm=just_grpo algorithm.max_staleness=1 algorithm.train_fraction=0.5",
        f"algorithm=diffu_grpo algorithm.max_staleness=1 algorithm.kl_coef=0.001 {BLOCKS}",
        "algorithm=diffu_grpo algorithm.passes=2 model.lora.rank=8 generation.steps_per_block=4",
    ],
)
@pytest.mark.system
def test_a_toy_task_is_learnt(rlx, small, masked, on_device, settings):
    sizes = ["run.steps=15", "algorithm.group_size=8", "optim.lr=1e-2", "data.validation=val.jsonl"]
    rlx(*small, f"model.name={masked()}", "model.dtype=float32", on_device, *sizes, *settings.split())
    rows = metrics("run")
    assert fmean(row["train/reward"] for row in rows[-3:]) > rows[1]["train/reward"] + 0.3
    assert max(row["train/logprob_error"] for row in rows[1:]) < 1e-4
    assert "train/reward" in Path("run/report.html").read_text()


def test_sft_teaches_an_answer_and_its_end_and_its_checkpoint_can_be_evaluated(rlx, export, tiny, masked):
    canvas = ["generation.max_new_tokens=6"]
    rlx(
        *stage("sft", tiny),
        f"model.name={masked()}",
        *canvas,
        "run.steps=60",
        "run.validate_every=0",
        "checkpoint.every=60",
        "run.dir=sft",
    )
    rlx(
        "algorithm=eval",
        "model.name=sft/checkpoints/step_60",
        "data.validation=val.jsonl",
        "env=prompts",
        *canvas,
        "run.dir=run",
    )
    assert all(
        re.fullmatch("aa[012]", line["messages"][-1]["content"]) for line in read_jsonl("run/rollouts/val_step_1.jsonl")
    )
    torch.testing.assert_close(export("sft/checkpoints/step_60", "--to", "exported"), weights("sft"))


@pytest.mark.parametrize("name", ["just_grpo", "diffu_grpo"])
@pytest.mark.system
def test_a_killed_run_resumes_exactly(rlx, child, small, masked, name):
    arguments = [*small, f"algorithm={name}", f"model.name={masked()}", "checkpoint.every=1"]
    rlx(*arguments, "run.dir=whole")
    assert child(*arguments, prepare=functools.partial(faults.die_in_save, 2)).result().status == -signal.SIGKILL
    assert "from step 1" in rlx(*arguments)
    assert_same_run("run", "whole")


def test_what_shows_only_in_the_model_is_refused(rlx, small, masked):
    arguments, own = [*small, "algorithm=just_grpo"], f"model.name={masked('own')}"
    assert "predicts no masked tokens" in rlx(*arguments, status=2)
    assert "set model.trust_remote_code=true" in rlx(*arguments, own, status=2)
    assert "4D attention mask" in rlx(*arguments, own, "model.trust_remote_code=true", *BLOCKS.split(), status=2)
    assert "no mask token MASK" in rlx(*arguments, f"model.name={masked()}", "model.mask_token=MASK", status=2)
    assert "predicts masked tokens" in rlx(*small, f"model.name={masked()}", "model.masked=false", status=2)


def test_the_loop_knows_nothing_of_diffusion():
    for name in ("trainers/rl", "trainers/learner", "trainers/mismatch", "rollout/collector", "artifacts/run"):
        assert not re.search("diffusion|masked|canvas", (ROOT / f"src/rlx/{name}.py").read_text(), re.I)
