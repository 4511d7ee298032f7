"""rlx's GPU kernels compile for an H100, and its decode step can be recorded as a CUDA graph."""

import pytest

from tests.support.published import CONFIGS

pytestmark = [pytest.mark.system, pytest.mark.timeout(900), pytest.mark.xdist_group("rehearsed kernels")]

SHARED_MEMORY = 227 * 1024  # the most that one block can have on sm_90


@pytest.fixture(scope="module")
def kernels(rehearse):
    return rehearse("kernels.compile_all")


@pytest.mark.parametrize("part", ["attention", "head", "decoding"])
def test_the_kernels_compile_for_sm_90_within_its_shared_memory(kernels, part):
    assert len(kernels[part]) >= 2  # forward and backward, or two models
    for kernel in kernels[part]:
        assert kernel["cubin"] > 0
        assert kernel["shared"] <= SHARED_MEMORY, kernel["name"]


def test_attention_has_a_fused_kernel_in_each_direction(kernels):
    fused = [kernel["name"] for kernel in kernels["attention"] if kernel["name"].startswith("triton_tem")]
    assert ["backward" in name for name in fused] == [False, True]


@pytest.mark.matrix
def test_attention_with_wide_or_unequal_heads_compiles_within_the_shared_memory(rehearse):
    shared = rehearse("kernels.compile_wide_attention")
    assert len(shared) == 4
    assert max(shared) <= SHARED_MEMORY, shared


def test_recomputation_on_autograds_thread_outlasts_dynamos_default_limit_of_8(rehearse):
    assert rehearse("kernels.recompute_on_another_thread", lengths=[1024, 2048, 4096, 8192, 16384]) == 10


def test_a_decode_step_is_recorded_once_and_touches_no_host_memory(rehearse):
    sizes = CONFIGS["Qwen/Qwen3-0.6B"] | {"num_hidden_layers": 2}
    found = rehearse("decoding.decode", sizes=sizes, tokens=4)
    (graph,) = found["graphs"]
    assert graph["operations"] > 0
    assert graph["with_host_tensors"] == []
    assert found["logits"] == [4, sizes["vocab_size"], "cuda"]
