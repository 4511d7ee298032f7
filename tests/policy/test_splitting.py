"""An episode that is too long is split over micro-batches where the loss allows, and its gradient stays the same."""

import asyncio
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from rlx.algorithms.distillation import DistillLoss
from rlx.algorithms.losses import PolicyLoss
from rlx.algorithms.supervised import DpoLoss, SftLoss
from rlx.config.build import build
from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.policy.client import PolicyClient
from rlx.policy.micro_batch_size import MicroBatchSize
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.process.worker import InProcessHandle
from rlx.records import Batch, MicroBatching, TokenSequence, TrainingSample
from tests.support.models import gradient, relative_error
from tests.support.policies import weighted_sum

BRANCH = 30  # tokens in a sequence, of which the first 10 are the episode's prompt


def episode(rng, turns):
    """Each turn starts a branch, as under a template that drops earlier reasoning."""
    prompt = rng.integers(4, 40, 10)
    branches = [np.concatenate([prompt, rng.integers(4, 40, BRANCH - 10)]).astype(np.int32) for _ in range(turns)]
    sequences = [TokenSequence(ids, np.arange(BRANCH) >= rng.integers(12, 25)) for ids in branches]
    sequences.insert(1, TokenSequence(branches[0], np.zeros(BRANCH, bool)))
    trained = sum(int(sequence.loss_mask.sum()) for sequence in sequences)
    advantages, *logprobs = rng.normal(size=(5, trained)).astype(np.float32)
    sampler, old, reference, teacher = (0.1 * row - 4 for row in logprobs)
    return TrainingSample(
        sequences, advantages, sampler, old, reference, teacher_logprobs=teacher, chosen_tokens=len(advantages) // 2
    )


def run(folder, samples, loss, micro_batching):
    """The scores, the gradient, the most tokens in one pass, and how often the first layer ran for each pass."""

    async def go():
        ranks, rank, passes, layer_calls = WorkerGroup(), TrainingWorker(0, 1, "cpu"), [], []
        ranks.handles[0] = InProcessHandle("rank", rank)
        context = {"model": ModelConfig(name=folder), "optim": OptimConfig(), "seed": 0, "device": "cpu"}
        fit = MicroBatchSize("policy", {}, trained=True, chosen=micro_batching)
        policy = await PolicyClient.start(ranks, partial(build, PolicyConfig(), **context), fit)
        module = rank.shareable_model(0).module
        module.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
        module.model.layers[0].mlp.register_forward_pre_hook(lambda *_: layer_calls.append(1))
        scores = await policy.accumulate(Batch(samples), loss)
        return scores, gradient(module), max(passes), len(layer_calls) / len(passes)

    return asyncio.run(go())


@pytest.mark.parametrize(
    ("loss", "top_k", "is_split"),
    [
        (PolicyLoss(100, kl_coef=0.1, correction="tis"), 0, True),
        (PolicyLoss(3, normalization="sequence", kl_coef=0.1), 0, True),
        (DistillLoss(PolicyLoss(3, normalization="sequence"), 0.0), 0, True),
        (DistillLoss(PolicyLoss(3, normalization="sequence"), 0.5), 3, True),
        (SftLoss(100), 0, True),
        (PolicyLoss(3, kind="gspo", normalization="sequence"), 0, False),
        (PolicyLoss(100, correction="sequence_mask"), 0, False),
        (DpoLoss(3, 50, 0.1), 0, False),
        (weighted_sum, 0, False),  # which does not say
    ],
)
def test_a_long_episode_is_split_if_the_loss_allows_and_keeps_its_gradient(tiny, loss, top_k, is_split):
    rng = np.random.default_rng(0)
    samples = [episode(rng, turns) for turns in (6, 1, 4)]
    if top_k:
        samples = [
            replace(
                sample,
                top_k_ids=np.tile(np.int32([5, 6, 7]), (len(sample.advantages), 1)),
                teacher_logprobs=np.tile(sample.teacher_logprobs[:, None], (1, top_k)),
            )
            for sample in samples
        ]
    whole, expected, _, _ = run(tiny(), samples, loss, MicroBatching(10_000, 10_000))
    scores, found, longest_pass, _ = run(tiny(), samples, loss, MicroBatching(50, 50))

    assert longest_pass <= 50 if is_split else longest_pass > 100
    assert relative_error(found, expected) < 1e-5
    assert scores.sums == pytest.approx(whole.sums, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(scores.values, whole.values)


@pytest.mark.parametrize(("turns", "layer_calls"), [(2, 1), (6, 2)])
def test_layers_are_recomputed_only_in_a_batch_with_a_sample_that_needs_it(tiny, turns, layer_calls):
    samples = [episode(np.random.default_rng(0), turns)]
    assert run(tiny(), samples, weighted_sum, MicroBatching(50, 50, recompute_above=80))[3] == layer_calls
