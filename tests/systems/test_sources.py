"""Published kinds of checkpoint on several ranks, under each backend and with outside engines."""

from functools import partial
from pathlib import Path

import pytest
import torch

from rlx.errors import UserError
from tests.policy.test_weights import sent_by
from tests.support.engines import SIZES
from tests.support.models import load_plain, save_model
from tests.support.policies import World, group
from tests.support.runs import metrics
from tests.support.sources import SOURCES, assert_holds, config_of, fp8, plain, rewrite

matrix, system = partial(pytest.param, marks=pytest.mark.matrix), partial(pytest.param, marks=pytest.mark.system)


@pytest.fixture(scope="module")
def world():
    started = {}

    def start(backend):
        if backend not in started:
            started[backend] = World(2)
        return started[backend]

    yield start
    for ranks in started.values():
        ranks.close()


@pytest.mark.xdist_group("sources")
@pytest.mark.parametrize(
    ("backend", "name", "layout"),
    [
        system("fsdp", "deepseek_v3-fp8-draft_layer", {}),
        matrix("fsdp", "qwen3-fp8", {"tensor_parallel": 2}),
        *(
            matrix(backend, name, {})
            for backend in ("fsdp", "automodel")
            for name in ("gpt_oss-mxfp4", "qwen3_5", "gemma3", "gpt2-no_prefix", "llama-pickled", "mixtral-sharded")
        ),
        system("automodel", "qwen3-fp8", {"tensor_parallel": 2}),
        matrix("automodel", "deepseek_v3-fp8-draft_layer", {}),
        matrix("automodel", "nemotron_h", {}),
        matrix("automodel", "qwen3_moe-no_prefix", {}),
        system("megatron", "qwen3_moe-fp8", {"expert_parallel": 2}),
        matrix("megatron", "llama-fp8-per_tensor", {"tensor_parallel": 2}),
        matrix("megatron", "qwen3_moe-no_prefix", {}),
        matrix("megatron", "llama-pickled", {"pipeline_parallel": 2}),
        matrix("megatron", "mixtral-sharded", {}),
        matrix("megatron", "glm4_moe-draft_layer", {"pipeline_parallel": 2}),
        matrix("megatron", "deepseek_v3-fp8-draft_layer", {"tensor_parallel": 2}),
        matrix("megatron", "qwen3_5-fp8", {"pipeline_parallel": 2}),
        matrix("megatron", "qwen3_5_moe", {"expert_parallel": 2}),
        system("megatron", "qwen3_5_moe-published", {"expert_parallel": 2}),
    ],
)
def test_two_ranks_give_back_what_came_in(world, backend, name, layout):
    ranks, expected = world(backend), SOURCES[name]("source")
    policy = ranks.policy(str(Path("source").absolute()), backend, **layout)
    ranks.step(policy, group([5, 6, 7], [[8, 9], [10]]), lr=0.0)
    ranks.run(policy.export(Path("model").absolute()))
    assert_holds("model", expected)
    [sent] = ranks.run(sent_by(policy))
    assert len(sent) > 10
    torch.testing.assert_close(sent, {key: expected[key].float() for key in sent}, rtol=0, atol=0)


@pytest.mark.matrix
@pytest.mark.xdist_group("sources")
@pytest.mark.parametrize("backend", ["fsdp", "automodel", "megatron"])
def test_two_ranks_refuse_a_missing_weight_and_never_lose_a_head(world, backend):
    ranks, tensors, folder = world(backend), SOURCES["llama"]("source"), str(Path("source").absolute())
    rewrite("source", {name: tensor for name, tensor in tensors.items() if name != "model.norm.weight"})
    with pytest.raises(UserError, match=r"stay random: model\.norm\.weight"):
        ranks.policy(folder, backend)
    expected = rewrite("source", tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1})
    if backend == "fsdp":
        ranks.exported(ranks.policy(folder, backend), "model")
        assert_holds("model", expected)
    else:
        with pytest.raises(UserError, match=r"ties .* and they differ"):
            ranks.policy(folder, backend)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", [matrix("vllm"), matrix("sglang")])
def test_an_outside_engine_samples_from_the_plain_weights_of_a_quantised_start(rlx, small, engine):
    fp8("source", partial(plain, family="llama", save=save_model, **SIZES))
    rlx(*small, f"generation={engine}", f"model.name={Path('source').absolute()}", "optim.lr=1e-2")
    steps = [row for row in metrics("run") if row["step"]]
    assert max(row["train/grad_norm"] for row in steps[:-1]) > 0
    assert max(row["train/logprob_error"] for row in steps) < 1e-3
    assert "quantization_config" not in config_of("run/model")
    assert load_plain("run/model").dtype == torch.float32
    assert not list(Path("run").glob("*dequantized*"))
