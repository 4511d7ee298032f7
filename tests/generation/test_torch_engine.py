"""What the embedded engine does beyond the conformance suite: every family, and no work twice."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import numpy as np
import pytest
import torch

from rlx.config.build import build
from rlx.config.engines import GenerationConfig
from rlx.config.sections import ModelConfig
from rlx.errors import RunError
from rlx.generation.base import WeightUpdate
from rlx.generation.torch.decoder import SharedPromptDecoder
from rlx.generation.transports import DirectBucket
from rlx.records import Request, Sampling
from tests.support.engines import PROMPT, gap, mixed_requests
from tests.support.models import FAMILIES, HYBRID_FAMILIES, QUICK_FAMILIES, load_plain, marked_slow


@asynccontextmanager
async def engine_of(folder, device="cpu", dtype="float32", reports_routes=False, **settings):
    model = ModelConfig(name=folder, dtype=dtype)
    factory = partial(build, GenerationConfig(**settings), model=model, device=device, shared=None)
    engine = factory(reports_routes=reports_routes)
    try:
        await engine.start()
        yield engine
    finally:
        await engine.close()


async def generate(engine, requests):
    return await asyncio.gather(*map(engine.generate, requests))


def run(folder, requests, **settings):
    async def main():
        async with engine_of(folder, **settings) as engine:
            return await generate(engine, requests)

    return asyncio.run(main())


async def update(engine, model, version):
    await engine.pause()
    for name, parameter in model.named_parameters():
        await engine.load_weights(WeightUpdate([DirectBucket({name: parameter.detach()})], 0, True))
    await engine.resume(version)


@pytest.mark.parametrize("family", marked_slow(FAMILIES, but=QUICK_FAMILIES))
def test_logprobs_are_those_of_transformers_and_batching_changes_no_token(tiny, device, family):
    requests, plain = mixed_requests(), load_plain(tiny(family))
    together, queued = (run(tiny(family), requests, device=device, max_batch_size=size) for size in (64, 5))
    for request, first, second in zip(requests, together, queued, strict=True):
        assert len(first.token_ids) == request.sampling.max_new_tokens
        assert first.finish_reason == "length"
        assert first.token_ids.tolist() == second.token_ids.tolist()
        assert max(gap(plain, request, first).max(), gap(plain, request, second).max()) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_prompt_is_prefilled_once_and_finished_answers_make_room_at_once(tiny, family):
    async def main():
        async with engine_of(tiny(family), max_batch_size=3) as engine:
            embedding = engine.model.module.get_input_embeddings()
            embedding.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
            await generate(engine, [Request(PROMPT, Sampling(length), 0) for length in (9, 2, 2, 4, 4)])

    seen = []
    asyncio.run(main())
    assert seen == [len(PROMPT), 3, 1, 3, 3, 3, 1, 1, 1]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "gpt_oss", "qwen3_5_text", "nemotron_h", "mamba2"])
def test_an_episodes_history_is_not_prefilled_again_until_the_weights_change(tiny, device, family):
    plain, seen = load_plain(tiny(family)), []

    async def episode(engine, number):
        """Returns how many tokens it had the model see."""
        prompt = PROMPT + number
        for turn in range(4):
            request = Request(prompt, Sampling(1 + (number + turn) % 3, 0.7), turn, episode=number)
            completion = await engine.generate(request)
            assert gap(plain, request, completion).max() < 1e-4
            history = np.concatenate([prompt, completion.token_ids])
            prompt = np.concatenate([history, PROMPT[: number + 1]])
        return history

    async def main():
        async with engine_of(tiny(family), device, max_batch_size=3) as engine:
            embedding = engine.model.module.get_input_embeddings()
            embedding.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
            histories = await asyncio.gather(*(episode(engine, number) for number in range(5)))
            if device == "cpu":  # a GPU's graphs have spare rows, and their replays call no hook
                assert sum(seen) == sum(len(history) - 1 for history in histories)

            async def cost(number, prompt):
                seen.clear()
                request = Request(prompt, Sampling(1), 0, episode=number)
                assert gap(plain, request, await engine.generate(request)).max() < 1e-4
                return sum(seen)

            rewritten = np.concatenate([histories[0][:-9], PROMPT[:4]])
            assert await cost(0, rewritten) <= (len(rewritten) if family in HYBRID_FAMILIES else 4)
            await engine.release(1)
            assert await cost(1, histories[1]) == len(histories[1])
            await update(engine, plain, 1)
            assert await cost(2, histories[2]) == len(histories[2])

    asyncio.run(main())


@pytest.mark.parametrize(("cached", "dropped", "cost"), [(10_000, 0, 4), (10_000, 7, 3 + 8 - 2), (45, 0, 40 + 5 + 3)])
def test_a_hybrid_goes_on_from_its_latest_state_that_applies_and_fits(tiny, cached, dropped, cost):
    """A template that drops reasoning drops the answer and the prompt's end. States count towards the cache's size."""
    folder, prompt, seen = tiny("qwen3_5_text"), np.arange(40, dtype=np.int32), []

    async def main():
        async with engine_of(folder, max_cached_tokens=cached) as engine:
            first = await engine.generate(Request(prompt, Sampling(5), 0, episode=0))
            kept = np.append(prompt, first.token_ids)[: 45 - dropped]
            request = Request(np.append(kept, [41, 42, 43]).astype(np.int32), Sampling(1), 0, episode=0)
            embedding = engine.model.module.get_input_embeddings()
            embedding.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
            return gap(load_plain(folder), request, await engine.generate(request)).max()

    assert asyncio.run(main()) < 1e-4
    assert seen == [cost]


def test_an_update_of_a_tied_embedding_reaches_the_head(tiny):
    plain, request = load_plain(tiny()), Request(PROMPT, Sampling(10), 0)
    plain.model.embed_tokens.weight.data[7] += 1

    async def main():
        async with engine_of(tiny()) as engine:
            await engine.pause()
            await engine.load_weights(
                WeightUpdate(
                    [DirectBucket({"model.embed_tokens.weight": plain.model.embed_tokens.weight.data})], 0, True
                )
            )
            await engine.resume(1)
            return await engine.generate(request)

    assert gap(plain, request, asyncio.run(main())).max() < 1e-4


def test_a_fault_of_the_engine_reaches_every_caller(tiny):
    async def main():
        async with engine_of(tiny(), max_batch_size=1) as engine:
            requests = [Request(np.array([10**6], np.int32), Sampling(4), 0), Request(PROMPT, Sampling(4), 0)]
            return await asyncio.gather(*map(engine.generate, requests), return_exceptions=True)

    assert [type(result) for result in asyncio.run(main())] == [RunError, RunError]


def running_out_of_memory_above(monkeypatch, answers):
    """Memory runs out in the middle of an answer, as it does when the cache grows."""
    next_logits = SharedPromptDecoder.next_logits

    def limited(self, running):
        logits = next_logits(self, running)
        if len(running) > answers and any(len(answer.token_ids) > 2 for answer in running):
            torch.empty(2**50)
        return logits

    monkeypatch.setattr(SharedPromptDecoder, "next_logits", limited)


def test_out_of_memory_it_goes_on_with_fewer_answers_and_draws_the_same(tiny, monkeypatch, caplog):
    expected = run(tiny(), requests := mixed_requests())
    running_out_of_memory_above(monkeypatch, 3)
    for found, plain in zip(run(tiny(), requests, max_batch_size=64), expected, strict=True):
        assert found.token_ids.tolist() == plain.token_ids.tolist()
        np.testing.assert_allclose(found.logprobs, plain.logprobs, atol=1e-4)
    assert "The engine ran out of memory" in caplog.text


@pytest.mark.parametrize(("failing", "later"), [(1, 16), (3, 16), (12, 6)])
def test_only_a_large_batch_that_runs_out_of_memory_lowers_later_ones(tiny, monkeypatch, failing, later):
    next_logits, sizes = SharedPromptDecoder.next_logits, []

    def failing_once(self, running):
        sizes.append(len(running))
        return next_logits(self, running) if len(sizes) > 1 else torch.empty(2**50)

    async def main():
        async with engine_of(tiny(), max_batch_size=16) as engine:
            for count in (failing, 20):
                await generate(engine, [Request(PROMPT, Sampling(2), seed) for seed in range(count)])
                await engine.pause()
                await engine.resume(count)

    monkeypatch.setattr(SharedPromptDecoder, "next_logits", failing_once)
    asyncio.run(main())
    assert max(sizes[1:]) == later


def test_out_of_memory_with_one_answer_it_names_the_remedy(tiny, monkeypatch):
    running_out_of_memory_above(monkeypatch, 0)
    with pytest.raises(RunError, match=r"(?s)with a single answer.*generation\.max_new_tokens"):
        run(tiny(), mixed_requests())


@pytest.mark.gpu
def test_so_it_does_when_a_gpu_is_really_full(tiny, caplog):
    folder = tiny(head_dim=128, num_attention_heads=16, num_key_value_heads=16)  # 32 KB of cache for each token
    requests = [Request(PROMPT, Sampling(300), seed) for seed in range(64)]  # 1 GB in all
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 0.8e9) / torch.cuda.mem_get_info()[1])
    try:
        completions = run(folder, requests, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "The engine ran out of memory" in caplog.text
    assert gap(load_plain(folder), requests[-1], completions[-1]).max() < 1e-3
