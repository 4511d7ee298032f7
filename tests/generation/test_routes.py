"""What every engine that reports routes must do. On a CPU, vLLM and SGLang are the real ones."""

import asyncio
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from rlx.builder.route_layout import route_layout
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.generation.route_layout import RouteLayout
from rlx.models.causal_lm import CausalLM
from rlx.records import Request, Sampling
from tests.generation.test_torch_engine import engine_of, generate, running_out_of_memory_above
from tests.support.checkpoints import load_stored, save_checkpoint
from tests.support.engines import PROMPT, SIZES, Rig, mixed_requests
from tests.support.gpu_branches import take_gpu_branches
from tests.support.models import load_plain
from tests.support.routes import differing_share, plain_routes
from tests.support.runs import named

# The first layer is dense, and the engines report it too. On a CPU, vLLM reloads no expert of under 32 a rank.
MODEL = SIZES | {"num_hidden_layers": 3, "n_routed_experts": 8, "moe_intermediate_size": 64}
LAYOUT = RouteLayout(layers=3, expert_layers=(1, 2), experts=8, experts_per_token=2)
LONG_PROMPT = np.tile(PROMPT, 4)  # several blocks of any prefix cache

matrix = partial(pytest.param, marks=pytest.mark.matrix)


def case(name, mark=None, device="cpu", **settings):
    label = "-".join([name, *settings, device])
    marks = [pytest.mark.xdist_group(f"routes-{label}"), *([getattr(pytest.mark, mark)] if mark else [])]
    return pytest.param((name, device, settings), id=label, marks=marks)


CASES = [
    case("torch", "system"),
    case("vllm", "matrix"),
    case("vllm", "matrix", tensor_parallel=2),
    case("sglang", "matrix"),
    *(case(name, "gpu", "cuda") for name in ("torch", "vllm", "sglang")),
]


@pytest.fixture(scope="module", params=CASES)
def started(request, tmp_path_factory):
    name, device, settings = request.param
    folders = [save_checkpoint(tmp_path_factory.mktemp("model"), "glm4_moe", seed, **MODEL) for seed in range(2)]
    rig = Rig(name, folders, tmp_path_factory.mktemp("sync"), device, 1200, LAYOUT, max_batch_size=6, **settings)
    rig.plain = list(map(load_stored, folders))
    rig.near_ties = 0.1 if device == "cuda" else 0.002
    yield rig
    rig.close()


def asking(prompt_ids, tokens, seed=0, **settings):
    return Request(prompt_ids, Sampling(tokens, return_routes=True), seed, **settings)


def mixed_and_asking():
    return [replace(each, sampling=replace(each.sampling, return_routes=True)) for each in mixed_requests()]


def expected_routes(model, request, completion):
    read = np.concatenate([request.prompt_ids, completion.token_ids[:-1]])
    return plain_routes(model, read)[request.known_routes :]


def assert_plain_routes(rig, model, requests):
    completions = rig.run(rig.generate(*requests))
    expected = [expected_routes(rig.plain[model], *pair) for pair in zip(requests, completions, strict=True)]
    found = [completion.routed_experts for completion in completions]
    assert [(len(routes), routes.dtype) for routes in found] == [(len(routes), np.uint8) for routes in expected]
    assert differing_share(np.concatenate(found), np.concatenate(expected)) <= rig.near_ties
    return completions


def test_routes_are_those_of_transformers_in_groups_that_share_a_prompt(rig):
    assert_plain_routes(rig, 0, mixed_and_asking())


def test_a_cached_prompt_has_routes_until_an_update_replaces_them(rig):
    for model in (0, 1):
        for _ in range(2):
            assert_plain_routes(rig, model, [asking(LONG_PROMPT, 4, episode=1)])
        rig.run(rig.update(1))


def test_a_later_turn_leaves_out_the_known_routes_and_a_branch_has_all(rig):
    prompt, known = LONG_PROMPT, 0
    for between_turns in (PROMPT[:7], PROMPT[:0], PROMPT):
        [completion] = assert_plain_routes(rig, 0, [asking(prompt, 5, episode=2, known_routes=known)])
        known += len(completion.routed_experts)
        prompt = np.concatenate([prompt, completion.token_ids, between_turns])
    branch = np.concatenate([prompt[: len(LONG_PROMPT) + 2], PROMPT[::-1]])
    assert_plain_routes(rig, 0, [asking(branch, 5, episode=2)])


def test_routes_end_with_the_tokens_where_a_stop_cuts_them_short(rig):
    stops = tuple(first + second for first in "abcdef" for second in "ghijklm")  # more than an engine is given
    requests = [Request(PROMPT, Sampling(300, 2.0, stop=stops, return_routes=True), seed) for seed in range(4)]
    assert "stop" in {completion.finish_reason for completion in assert_plain_routes(rig, 0, requests)}


def test_a_request_that_asks_for_none_gets_none(rig):
    plain, other = rig.run(rig.generate(Request(PROMPT, Sampling(3), 0), asking(PROMPT, 3)))
    assert plain.routed_experts is None
    assert len(other.routed_experts) == len(PROMPT) + 2


def test_tokens_keep_their_first_routes_when_an_update_interrupts_the_answer(rig):
    request, old = asking(PROMPT, 300), rig.version

    async def main():
        spanning = asyncio.ensure_future(rig.generate(request))
        await rig.generate(asking(PROMPT, 5))
        await rig.update(1)
        return await spanning

    [completion] = rig.run(main())
    assert set(completion.versions) == {old, old + 1}
    routes, earlier = completion.routed_experts, len(PROMPT) - 1 + (completion.versions == old).sum()
    before, after = (expected_routes(model, request, completion) for model in rig.plain)
    assert differing_share(routes[:earlier], before[:earlier]) <= rig.near_ties
    assert differing_share(routes[earlier:], before[earlier:]) > 0.5
    if rig.config.package:  # the embedded engine keeps a request's cache, and the others compute it again
        assert differing_share(routes[earlier:], after[earlier:]) <= rig.near_ties


@pytest.mark.matrix
@pytest.mark.timeout(900)
def test_a_restarted_engine_reports_the_routes_of_the_repeated_request(rig):
    rig.run(rig.update(1))
    [engine] = named(os.getpid(), "engine")
    engine.kill()
    assert_plain_routes(rig, 1, [asking(LONG_PROMPT, 5, known_routes=40)])


@pytest.mark.parametrize(
    ("family", "way"),
    [
        ("qwen3_moe", "as on a GPU"),
        ("qwen3_moe", "one at a time"),
        ("qwen3_moe", "out of memory"),
        ("nemotron_h", "as usual"),
        *(matrix(family, "as usual") for family in ("mixtral", "gpt_oss", "qwen3_next", "qwen3_5_moe_text")),
        matrix("qwen3_5_moe_text", "as on a GPU"),
        matrix("nemotron_h", "one at a time"),
    ],
)
def test_the_embedded_engine_reports_routes_however_it_decodes(tiny, monkeypatch, caplog, family, way):
    if way == "as on a GPU":
        take_gpu_branches(monkeypatch)
    elif way == "one at a time":
        monkeypatch.setattr(CausalLM, "decodes_in_batches", False)
    elif way == "out of memory":
        running_out_of_memory_above(monkeypatch, 3)
    first = [asking(PROMPT[: 20 + seed // 2], 3 + seed, seed, episode=seed) for seed in range(5)]

    def next_turn(request, completion):
        prompt_ids = np.concatenate([request.prompt_ids, completion.token_ids, PROMPT[:5]])
        known = len(completion.routed_experts) if request.seed % 2 else 0
        return replace(request, prompt_ids=prompt_ids, known_routes=known)

    async def main():
        async with engine_of(tiny(family), reports_routes=True) as engine:
            answers = await generate(engine, first)
            second = list(map(next_turn, first, answers))
            return zip(first + second, answers + await generate(engine, second), strict=True)

    plain = load_plain(tiny(family))
    for request, completion in asyncio.run(main()):
        assert differing_share(completion.routed_experts, expected_routes(plain, request, completion)) == 0
    assert ("ran out of memory" in caplog.text) == (way == "out of memory")


@pytest.mark.parametrize(
    ("family", "expert_layers"),
    [
        ("glm4_moe", (1,)),
        ("nemotron_h", (2,)),
        matrix("deepseek_v3", (1,)),
        matrix("ernie4_5_moe", (1,)),
        *(matrix(family, (0, 1)) for family in ("minimax_m2", "gpt_oss", "qwen3_moe")),
    ],
)
def test_the_layout_names_the_layers_with_experts(tmp_path, family, expert_layers):
    model = ModelConfig(save_checkpoint(tmp_path, family))
    assert route_layout(model) == RouteLayout(4 if family == "nemotron_h" else 2, expert_layers, 4, 2)


@pytest.mark.parametrize(
    ("reported", "message"),
    [
        (np.zeros((5, 3, 2), np.uint8), "routes that are not 2 of the 8 experts"),
        (np.tile([7, 8], 15), "routes that are not 2 of the 8 experts"),
        (np.tile([-1, 0], 15), "routes that are not 2 of the 8 experts"),
        (np.tile([0, 1], (5, 2, 1)), r"an array of shape \(5, 2, 2\)"),
        (np.tile([0, 1], 4), r"an array of shape \(8,\)"),
    ],
)
def test_a_report_that_holds_no_routes_is_refused(reported, message):
    with pytest.raises(UserError, match=f"generation=sglang reported {message}"):
        LAYOUT.from_all_layers(reported, "sglang")
