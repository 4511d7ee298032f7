"""Sampling and training as a GPU does them: in bfloat16, with real head sizes. A CPU rehearses the same branches."""

import asyncio

import numpy as np
import pytest
import torch

from rlx.doctor.toy import add_large_biases
from rlx.generation.torch import graphs
from rlx.models import attention
from rlx.records import Batch, Request, Sampling
from tests.generation.test_torch_engine import engine_of, generate
from tests.policy.test_one_rank import start
from tests.support.engines import PROMPT, gap, mixed_requests
from tests.support.gpu_branches import take_gpu_branches
from tests.support.models import HYBRID_FAMILIES, TREE_FAMILIES, gradient, load_plain, marked_slow, relative_error
from tests.support.policies import group, plain_backward, weighted_sum
from tests.support.runs import metrics

EXPERTS = ("qwen3_moe", "mixtral", "gpt_oss")  # rounding sends the odd token to another expert


@pytest.fixture
def replays(device, monkeypatch):
    """Gains an entry for each replay of a graph."""
    if device == "cpu":
        return take_gpu_branches(monkeypatch)
    seen, record = [], graphs.record

    def counting(step):
        replay = record(step)
        return lambda: seen.append(step) or replay()

    monkeypatch.setattr(graphs, "record", counting)
    return seen


@pytest.fixture(scope="module")
def wide(tiny):
    """A family with heads of 64, and weights that bfloat16 holds exactly."""

    def folder(family):
        sizes = {"n_embd": 256} if family == "gpt2" else {"hidden_size": 256, "head_dim": 64, "intermediate_size": 128}
        load_plain(path := tiny(family, initializer_range=0.04, **sizes)).bfloat16().float().save_pretrained(path)
        return path

    return folder


@pytest.fixture(scope="module")
def qwen_like(tiny):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = tiny("qwen2", initializer_range=0.06, rope_theta=1e6, **sizes)
    model = load_plain(folder)
    torch.manual_seed(0)
    add_large_biases(model.model.layers[0].self_attn)
    model.bfloat16().float().save_pretrained(folder)
    return folder


def sample(folder, device, requests, dtype="bfloat16", **settings):
    async def main():
        async with engine_of(folder, device, dtype, **settings) as engine:
            assert engine.model.takes_forests
            return await generate(engine, requests)

    return asyncio.run(main())


def mean_gap(folder, requests, completions):
    plain = load_plain(folder)
    return np.concatenate([gap(plain, *pair) for pair in zip(requests, completions, strict=True)]).mean()


@pytest.mark.parametrize(
    "family",  # a CPU is slow at GPT-2's products in bfloat16
    [pytest.param(family, marks=[pytest.mark.matrix] if family == "gpt2" else []) for family in TREE_FAMILIES],
)
def test_each_family_samples_what_float32_would(wide, device, replays, family):
    requests = mixed_requests()
    assert mean_gap(wide(family), requests, sample(wide(family), device, requests, max_batch_size=7)) < 0.02
    assert bool(replays) == (family not in EXPERTS)


@pytest.mark.parametrize("family", TREE_FAMILIES)
def test_each_family_has_the_gradient_of_float32(wide, device, replays, family):
    """The forest is long enough for FlexAttention on a GPU."""
    policy, plain = start(wide(family), device, model={"dtype": "bfloat16"}), load_plain(wide(family))
    rng = np.random.default_rng(0)
    samples = group(rng.integers(4, 40, 90), rng.integers(4, 40, (4, 40)))
    found = asyncio.run(policy.accumulate(Batch(samples), weighted_sum))
    assert np.abs(np.concatenate(found.values) - plain_backward(plain, samples).numpy()).mean() < 0.02
    assert relative_error(gradient(policy.model.module).cpu(), gradient(plain)) < (0.15 if family in EXPERTS else 0.05)
    assert found.tokens_computed < 90 + 4 * 40


@pytest.mark.parametrize("family", marked_slow(HYBRID_FAMILIES, but=["qwen3_5_text"]))
def test_a_hybrids_graphs_move_its_states_on(tiny, device, replays, family):
    """Answers join and leave, so states change slots, and the batch outgrows the first graph."""
    requests = mixed_requests()
    completions = sample(tiny(family), device, requests, "float32", max_batch_size=11)
    assert mean_gap(tiny(family), requests, completions) < 1e-4
    assert bool(replays) == (family not in ("qwen3_5_moe_text", "qwen3_next", "nemotron_h"))  # those have experts


@pytest.mark.parametrize("family", marked_slow(["qwen3_5_text", "bamba", "lfm2"], but=[]))
def test_a_hybrid_samples_and_trains_near_float32(tiny, device, replays, family):
    """On a GPU, this takes the kernels that are installed."""
    heads = {"linear_key_head_dim": 64, "linear_value_head_dim": 64} if family == "qwen3_5_text" else {}
    heads |= {"mamba_d_head": 64, "mamba_d_state": 64, "mamba_chunk_size": 64} if family == "bamba" else {}
    folder, rng = tiny(family, hidden_size=256, initializer_range=0.04, **heads), np.random.default_rng(0)
    requests = mixed_requests()
    assert mean_gap(folder, requests, sample(folder, device, requests)) < 0.02
    policy, plain = start(folder, device, model={"dtype": "bfloat16"}), load_plain(folder)
    samples = group(rng.integers(4, 40, 90), rng.integers(4, 40, (4, 40)))
    asyncio.run(policy.accumulate(Batch(samples), weighted_sum))
    plain_backward(plain, samples)
    assert relative_error(gradient(policy.model.module).cpu(), gradient(plain)) < 0.05


def test_graphs_are_recorded_anew_only_when_the_cache_moves_or_the_batch_changes_size(tiny, device, replays):
    lengths = [300, 280, *[3] * 130]
    requests = [Request(PROMPT[: 5 + seed % 3], Sampling(length), seed) for seed, length in enumerate(lengths)]
    completions = sample(tiny(), device, requests, "float32", max_batch_size=200)
    assert mean_gap(tiny(), requests[:4], completions[:4]) < 1e-5
    assert len(set(replays)) == 3  # 256 rows, 128 rows, and 128 rows with a longer cache
    assert len(replays) == 299 - 3


def test_top_p_is_replayed_when_graphs_decode(rlx, small, on_device, replays):
    rlx(*small, on_device, "model.dtype=float32", "generation.top_p=0.8", "run.steps=1")
    assert metrics("run")[0]["train/logprob_error"] < 1e-4
    assert replays


@pytest.mark.matrix
def test_large_key_biases_keep_the_shared_prefixes_and_the_gap_small(rlx, small, on_device, replays, qwen_like):
    sizes = ["generation.max_new_tokens=24", "algorithm.group_size=8", "optim.lr=1e-5", "model.dtype=bfloat16"]
    assert "plain path" not in rlx(*small, f"model.name={qwen_like}", on_device, *sizes)
    print(f"gaps: {[round(row['train/logprob_error'], 4) for row in metrics('run')]}")
    for row in metrics("run"):
        assert row["train/logprob_error"] < 0.02
        assert row["tokens/computed"] < row["tokens/generated"] + 3 * 20  # each of the three prompts once
    assert replays


@pytest.mark.parametrize("tokens", [33, 65, 129])
def test_the_last_query_of_a_block_has_its_own_mask(device, tokens):
    torch.manual_seed(0)
    query, key, value = (torch.randn(*heads, tokens, 64, device=device) for heads in ((2, 3), (2,), (2,)))
    visible = torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril()
    expected = (query @ key[:, None].mT / 8).masked_fill(~visible, -torch.inf).softmax(-1) @ value[:, None]
    found = attention.attend_masked(query, key, value, visible, attention.LayerOptions(1 / 8))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_scores_are_not_rounded_to_bfloat16(device, monkeypatch):
    monkeypatch.setattr(attention, "fits_cpu_kernel", lambda *_: False)
    torch.manual_seed(0)
    query = (torch.randn(8, 2, 6, 128) + 3.5 * torch.randn(1, 2, 6, 128)).to(device, torch.bfloat16)
    key = (torch.randn(8, 2, 300, 128) + 27 * torch.randn(1, 2, 1, 128)).to(device, torch.bfloat16)
    value = torch.randn(8, 2, 300, 128).to(device, torch.bfloat16)
    bias, options = torch.zeros(1, 300, device=device), attention.LayerOptions(128**-0.5)
    exact = (query.double() @ key.double().mT * options.scale).softmax(-1) @ value.double()
    assert relative_error(attention.attend_part(query, key, value, bias, options)[0], exact) < 0.01
