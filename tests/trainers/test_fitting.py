"""A run keeps the micro-batch that it chose, and goes on with less when memory runs out."""

import json
import string
from pathlib import Path

import numpy as np
import pytest
import torch

from rlx.policy.fsdp import FsdpPolicy
from rlx.policy.optimizer import Optimizer
from tests.support.models import load_plain, relative_error
from tests.support.policies import first_moment
from tests.support.runs import metrics, write_jsonl

ROWS = 8  # for each rank, in each step


def saved_micro_batch(step, name="policy"):
    return json.loads(Path(f"run/checkpoints/step_{step}/state.json").read_text())["micro_batches"]["models"][name]


def sft(folder, lengths, ranks=1):
    """Step n trains on answers of the n-th length. With beta1 = 0, a checkpoint's first moment is its gradient."""
    rng, letters = np.random.default_rng(0), list(string.ascii_lowercase)
    answers = ["".join(rng.choice(letters, length)) for length in lengths for _ in range(ROWS * ranks)]
    write_jsonl("train.jsonl", [{"prompt": f"say {n}", "completion": answer} for n, answer in enumerate(answers)])
    return [
        *("algorithm=sft", f"model.name={folder}", "data.train=train.jsonl", "data.shuffle=false", "run.dir=run"),
        *(f"algorithm.prompts_per_step={ROWS * ranks}", f"policy.workers={ranks}", f"run.steps={len(lengths)}"),
        *("optim.beta1=0", "optim.max_grad_norm=null", "checkpoint.every=1", "checkpoint.keep_top_k=null"),
        *("cluster.max_restarts=0", "cluster.gpus_per_node=0"),
    ]


@pytest.mark.parametrize(
    ("device", "ranks", "more", "lengths", "back_to"),
    [
        pytest.param("cpu", 1, [], [10, 400], None, marks=pytest.mark.system),
        pytest.param("cpu", 2, [], [10, 400], 1, marks=pytest.mark.matrix),
        pytest.param("cpu", 2, [], [400], 0, marks=pytest.mark.matrix),
        pytest.param("cuda", 1, [], [10, 400], None, marks=pytest.mark.gpu),
        pytest.param("cuda", 1, ["policy.cpu_offload=true"], [10, 400], 1, marks=pytest.mark.gpu),  # under FSDP2
    ],
)
def test_under_a_real_cap_a_run_finishes_with_the_gradient_of_an_uncapped_one(
    rlx, child, tiny, device, ranks, more, lengths, back_to
):
    if device == "cuda":  # a step's activations take about 1.7 GB
        folder, headroom, tolerance = tiny(head_dim=64, intermediate_size=32768, initializer_range=0.02), 1000, 2e-2
    else:  # and here 500 MB
        folder, headroom, tolerance = tiny(intermediate_size=4096, initializer_range=0.02), 400, 1e-4
    run = [*sft(folder, lengths, ranks), f"cluster.gpus_per_node={int(device == 'cuda')}", *more]
    run += ["policy.micro_batch_tokens=4096"]
    cap = ["policy._target_=tests.support.memory.CappedPolicy", f"policy.headroom_mb={headroom}"]
    if device == "cpu":  # the limit is the whole process's
        result = child(*run, *cap).result()
        assert result.status == 0, result.output
        output = result.output
    else:
        output = rlx(*run, *cap)
    rlx(*run, "run.dir=uncapped")

    assert ("CUDA out of memory" if device == "cuda" else "DefaultCPUAllocator") in output
    assert "The policy goes on with micro-batches of" in output
    assert "go back" not in output if back_to is None else f"All ranks go back to step {back_to}" in output
    assert [row["step"] for row in metrics("run")] == [row["step"] for row in metrics("uncapped")]
    last, plain = len(lengths), load_plain(folder)
    assert saved_micro_batch(last)["tokens"] < 2048
    found, expected = (first_moment(f"{name}/checkpoints/step_{last}/policy", plain) for name in ("run", "uncapped"))
    print(f"{ranks} ranks, {saved_micro_batch(last)}: the gradient differs by {relative_error(found, expected):.1e}")
    assert relative_error(found, expected) < tolerance


@pytest.fixture
def scarce(monkeypatch):
    """From now on memory runs out in a pass over more tokens than this, or than that with recomputation."""

    def limit(plain, recomputed):
        real = FsdpPolicy._run_micro_batch

        def run_micro_batch(self, batch, *args):
            scores = real(self, batch, *args)  # first, so that there is a gradient to discard
            if scores.tokens_computed > (recomputed if batch.micro_batching.recompute else plain):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return scores

        monkeypatch.setattr(FsdpPolicy, "_run_micro_batch", run_micro_batch)

    return limit


def test_the_micro_batch_is_halved_then_layers_are_recomputed_and_a_resume_keeps_both(rlx, tiny, scarce, monkeypatch):
    run = [*sft(tiny(), [40, 40, 40]), "policy.micro_batch_tokens=256", "policy.activation_checkpointing=false"]
    rlx(*run, "run.dir=plenty", "run.steps=1")
    scarce(plain=30, recomputed=100)
    output = rlx(*run, "run.steps=1")
    assert "The policy takes micro-batches of 256 tokens." in output
    steps = [line for line in output.splitlines() if "goes on with" in line]
    assert ["with recomputation" in line for line in steps] == [False, False, True]
    assert metrics("run")[-1]["train/grad_norm"] == pytest.approx(metrics("plenty")[-1]["train/grad_norm"], rel=1e-5)
    smaller = saved_micro_batch(1)
    assert smaller["tokens"] <= 64
    assert smaller["recompute"]

    output = rlx(*run, "run.steps=2")
    assert "with recomputation, as before" in output
    assert "goes on with" not in output
    assert saved_micro_batch(2) == smaller

    scarce(plain=1000, recomputed=1000)
    rlx(*run, "policy.micro_batch_tokens=20", "policy.activation_checkpointing=true")
    assert saved_micro_batch(3) == smaller | {"tokens": 20, "limit": 20}


def test_with_nothing_left_to_shrink_the_error_names_remedies(rlx, tiny, scarce):
    scarce(plain=30, recomputed=30)
    output = rlx(*sft(tiny(), [40]), status=2)
    assert "nothing left to shrink" in output
    assert "model.max_seq_len" in output
    assert "Traceback" not in output


def test_no_micro_batch_is_blamed_for_an_optimizer_that_does_not_fit(rlx, tiny, monkeypatch):
    monkeypatch.setattr(Optimizer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    output = rlx(*sft(tiny(), [40]), status=2)
    assert "weights and optimizer state leave too little room" in output
    assert "goes on with" not in output
