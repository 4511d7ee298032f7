"""What every engine must do. On a CPU, vLLM and SGLang are the real ones, and TensorRT-LLM is a double."""

import asyncio
import itertools

import numpy as np
import pytest
import torch

from rlx.generation.broadcast import BroadcastSender
from rlx.records import Request, Sampling
from tests.support.engines import PROMPT, SIZES, Rig, gap, mixed_requests
from tests.support.models import END, EOS, VOCABULARY, load_plain

CONTEXT = 1200
LONG_PROMPT = np.tile(PROMPT, 4)  # several blocks of any prefix cache


def case(name, family="llama", span=1, device="cpu", mark=None, **settings):
    label = "-".join([name, family, f"tp{span}", *settings, device])
    marks = [pytest.mark.xdist_group(label), *([getattr(pytest.mark, mark)] if mark else [])]
    return pytest.param((name, family, device, settings | {"tensor_parallel": span}), id=label, marks=marks)


CASES = [
    case("torch"),
    case("trtllm", "qwen3_moe", 2, mark="system", expert_parallel=True),
    case("trtllm", mark="matrix"),
    case("vllm", "qwen3", 2, mark="system"),
    *(case("vllm", *layout, mark="matrix") for layout in [("llama", 1), ("llama", 2), ("qwen3", 1)]),
    *(case("sglang", *layout, mark="matrix") for layout in [("llama", 1), ("qwen3", 2)]),
    *(case(name, "qwen3", 2, mark="matrix", nodes=2) for name in ("vllm", "sglang")),
    *(case(name, "qwen3", 2, device="cuda", mark="gpu", nodes=2) for name in ("vllm", "sglang")),
    *(case("torch", family, device="cuda", mark="gpu") for family in ("llama", "qwen3")),
    *(
        case(name, family, device="cuda", mark="gpu")
        for name in ("vllm", "sglang", "trtllm")
        for family in ("llama", "qwen3_moe")
    ),
]


@pytest.fixture(scope="module", params=CASES)
def started(request, tiny, tmp_path_factory):
    name, family, device, settings = request.param
    folders = [tiny(family, seed=seed, **SIZES) for seed in range(2)]
    rig = Rig(name, folders, tmp_path_factory.mktemp("sync"), device, CONTEXT, max_batch_size=6, **settings)
    rig.plain = list(map(load_plain, folders))
    yield rig
    rig.close()


def assert_agree(rig, model, requests):
    completions = rig.run(rig.generate(*requests))
    for request, completion in zip(requests, completions, strict=True):
        assert gap(rig.plain[model], request, completion).max() < rig.tolerance
        assert set(completion.versions) == {rig.version}
    return completions


def test_logprobs_are_those_of_transformers_at_any_temperature(started):
    requests = mixed_requests()
    for request, completion in zip(requests, assert_agree(started, 0, requests), strict=True):
        assert (len(completion.token_ids), completion.finish_reason) == (request.sampling.max_new_tokens, "length")


@pytest.mark.parametrize("transport", ["shared", "collective", "files"])
def test_an_update_takes_effect_although_the_prompt_is_cached(rig, transport):
    if transport == "collective" and rig.device == "cuda":
        pytest.skip("NCCL needs the policy and the engine on different GPUs")
    requests = [Request(LONG_PROMPT, Sampling(6, temperature), 0) for temperature in (1.0, 0.6)]
    for _ in range(2):
        assert_agree(rig, 0, requests)
    rig.run(rig.update(1, transport))
    for _ in range(2):
        completions = assert_agree(rig, 1, requests)
    assert gap(rig.plain[0], requests[0], completions[0]).mean() > 0.2


def test_temperature_0_is_greedy_and_seeds_differ_otherwise(rig):
    [greedy] = rig.run(rig.generate(Request(PROMPT, Sampling(1, 0.0), 0)))
    logits = rig.plain[0](torch.tensor(PROMPT)[None].long()).logits[0, -1]
    assert logits[greedy.token_ids[0]] > logits.max() - rig.tolerance  # rounding may decide a near tie
    completions = rig.run(rig.generate(*(Request(PROMPT, Sampling(20), seed) for seed in range(8))))
    assert len({tuple(completion.token_ids) for completion in completions}) == 8


def test_any_stop_id_ends_an_answer_and_is_kept(rig):
    stops = frozenset({EOS, END, 9})  # the tokenizer's, the generation config's, and one that the engine does not know
    completions = assert_agree(
        rig, 0, [Request(PROMPT, Sampling(400, 2.0, stop_token_ids=stops), seed) for seed in range(24)]
    )
    assert {completion.token_ids[-1] for completion in completions} == stops
    for completion in completions:
        assert completion.finish_reason == "stop"
        assert not stops & set(completion.token_ids[:-1])


def test_an_answer_that_ends_at_once_is_its_one_stop_token(rig):
    [completion] = assert_agree(
        rig, 0, [Request(PROMPT, Sampling(5, stop_token_ids=frozenset(range(len(VOCABULARY)))), 0)]
    )
    assert (len(completion.token_ids), completion.finish_reason) == (1, "stop")


def test_a_stop_string_that_spans_tokens_ends_an_answer(rig):
    stops = tuple(first + second for first in "abcdef" for second in "ghijklm")
    for completion in assert_agree(
        rig, 0, [Request(PROMPT, Sampling(900, 2.0, stop=stops), seed) for seed in range(4)]
    ):
        pieces = [VOCABULARY[id] for id in completion.token_ids]
        assert completion.finish_reason == "stop"
        assert any(stop in "".join(pieces) for stop in stops)
        assert not any(stop in "".join(pieces[:-1]) for stop in stops)


def test_an_answer_may_fill_the_context_to_its_last_token(rig):
    requests = [Request(np.resize(PROMPT, CONTEXT - room), Sampling(room), 0) for room in (1, 5)]
    assert [len(completion.token_ids) for completion in assert_agree(rig, 0, requests)] == [1, 5]


def test_aborted_requests_make_room(rig):
    async def main():
        endless = [asyncio.ensure_future(rig.generate(Request(PROMPT, Sampling(1100), seed))) for seed in range(60)]
        await asyncio.sleep(0.3)
        for task in endless:
            task.cancel()
        seconds = 120 if rig.device == "cuda" else 10  # where a kernel may have to be compiled first
        return await asyncio.wait_for(rig.generate(Request(PROMPT, Sampling(3), 0)), seconds)

    assert len(rig.run(main())[0].token_ids) == 3


def test_an_update_with_requests_in_flight(rig):
    long, short, old = Request(PROMPT, Sampling(600), 0), Request(PROMPT, Sampling(5, 0.5), 1), rig.version

    async def main():
        spanning = asyncio.ensure_future(rig.generate(long))
        [before] = await rig.generate(short)
        await rig.update(1)
        return before, *await rig.generate(short), *await spanning  # while the old prefill of this prompt is in use

    before, after, spanning = rig.run(main())
    assert gap(rig.plain[0], short, before).max() < rig.tolerance
    assert gap(rig.plain[1], short, after).max() < rig.tolerance
    assert (set(before.versions), set(after.versions)) == ({old}, {old + 1})
    assert spanning.versions.tolist() == sorted(spanning.versions)
    assert (len(spanning.versions), set(spanning.versions)) == (600, {old, old + 1})
    assert gap(rig.plain[0], long, spanning)[spanning.versions == old].max() < rig.tolerance
    if rig.config.package:  # the embedded engine keeps a request's cache, and the others compute it again
        assert gap(rig.plain[1], long, spanning)[spanning.versions > old].max() < rig.tolerance


def test_an_engine_wakes_with_the_new_weights(rig):
    requests = [Request(LONG_PROMPT, Sampling(6, 0.7), 0)]
    for model in (1, 0, 0):
        rig.run(rig.generate(*requests))
        rig.run(rig.engines.sleep())
        rig.run(rig.update(model))
        assert_agree(rig, model, requests)


def test_a_delta_takes_effect_and_a_sleep_makes_it_dense(rig):
    requests = [Request(LONG_PROMPT, Sampling(6, 0.7), 0)]
    sync = rig.new_sync(0, "delta")
    whole = rig.run(rig.send(sync))
    with rig.changed(0, rig.plain[0]) as changed_bytes:
        assert changed_bytes <= rig.run(rig.send(sync)) < 2 * changed_bytes
        assert_agree(rig, 0, requests)
        rig.run(rig.engines.sleep())
        assert rig.run(rig.send(sync)) == whole
        assert_agree(rig, 0, requests)
    assert rig.run(rig.send(sync)) < 2 * changed_bytes
    assert_agree(rig, 0, requests)


@pytest.mark.parametrize("bucket", [1, 4])
def test_an_engine_takes_the_weights_anew_after_a_broadcast_that_broke_off(rig, monkeypatch, caplog, bucket):
    """To an engine, this is what the death of another looks like."""
    real, calls = BroadcastSender.begin_sending, itertools.count(1)

    async def begin_sending(self):
        if next(calls) == bucket:
            self.abort()
        await real(self)

    monkeypatch.setattr(BroadcastSender, "begin_sending", begin_sending)
    rig.run(rig.update(1, "collective" if rig.device == "cpu" else "delta"))  # NCCL needs a second GPU
    assert "broke off, and begins again" in caplog.text
    assert_agree(rig, 1, [Request(LONG_PROMPT, Sampling(6, 0.7), 0)])
