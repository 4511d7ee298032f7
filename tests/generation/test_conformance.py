"""What every engine must do, here and in another process."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import numpy as np
import pytest
import torch

from rlx.cluster.transports import DirectParcel
from rlx.config.backends import GenerationConfig
from rlx.config.build import build
from rlx.config.sections import ModelConfig
from rlx.errors import RunError
from rlx.process.link import Launch
from rlx.process.worker import Worker
from rlx.records import Request, Sampling
from tests.support.forests import random_sequences
from tests.support.models import END, EOS, FAMILIES, VOCABULARY, load_plain, plain_logprobs

PROMPT = np.arange(4, 34, dtype=np.int32)


class Remote:
    def __init__(self, worker):
        self._worker, self.close = worker, worker.close

    def __getattr__(self, method):
        return partial(self._worker.call, method)


@asynccontextmanager
async def engine_of(folder, device="cpu", remote=False, **settings):
    model = ModelConfig(name=folder, dtype="float32")
    factory = partial(build, GenerationConfig(**settings), model=model, device=device, shared=None)
    engine = Remote(await Worker.start(Launch("engine"), factory)) if remote else factory()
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


def gap(model, request, completion):
    token_ids = np.concatenate([request.prompt_ids, completion.token_ids])
    with torch.no_grad():
        mask = np.arange(len(token_ids)) >= len(request.prompt_ids)
        expected = plain_logprobs(model, token_ids, mask, request.sampling.temperature or 1.0)
    return np.abs(expected.numpy() - completion.logprobs)


async def update(engine, model, version):
    await engine.pause()
    for name, parameter in model.named_parameters():
        await engine.load_weights(DirectParcel({name: parameter.detach()}), 0)
    await engine.resume(version)


def mixed_requests():
    """Groups of unequal size, with prompts and answers of unequal length."""
    rng = np.random.default_rng(0)
    prompts = [prompt for prompt in random_sequences(rng, 6) for _ in range(rng.integers(1, 5))]
    settings = [Sampling(int(rng.integers(1, 30)), float(rng.choice([0, 0.6, 1]))) for _ in prompts]
    return [Request(*pair, seed) for seed, pair in enumerate(zip(prompts, settings, strict=True))]


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_those_of_transformers_and_batching_changes_no_token(tiny, device, family):
    requests, plain = mixed_requests(), load_plain(tiny(family))
    together, queued = (run(tiny(family), requests, device=device, max_batch_size=size) for size in (64, 5))
    for request, first, second in zip(requests, together, queued, strict=True):
        assert len(first.token_ids) == request.sampling.max_new_tokens
        assert first.finish_reason == "length"
        assert first.token_ids.tolist() == second.token_ids.tolist()
        assert max(gap(plain, request, first).max(), gap(plain, request, second).max()) < 1e-4


def test_each_seed_gives_another_answer(tiny):
    completions = run(tiny(), [Request(PROMPT, Sampling(20), seed) for seed in [*range(8), 0]])
    answers = [tuple(completion.token_ids) for completion in completions]
    assert len(set(answers)) == 8
    assert answers[0] == answers[-1]


def test_any_stop_id_ends_an_answer_and_is_kept(tiny):
    sampling = Sampling(400, 5.0, stop_token_ids=frozenset({EOS, END}))
    completions = run(tiny(), [Request(PROMPT, sampling, seed) for seed in range(16)])
    assert {completion.token_ids[-1] for completion in completions} == {EOS, END}
    for completion in completions:
        assert completion.finish_reason == "stop"
        assert not {EOS, END} & set(completion.token_ids[:-1])


def test_a_stop_string_that_spans_tokens_ends_an_answer(tiny):
    [free] = run(tiny(), [Request(PROMPT, Sampling(20, 2.0), 1)])
    stop = "".join(VOCABULARY[token] for token in free.token_ids[6:9])
    [stopped] = run(tiny(), [Request(PROMPT, Sampling(20, 2.0, stop=("never", stop)), 1)])
    assert (stopped.token_ids.tolist(), stopped.finish_reason) == (free.token_ids[:9].tolist(), "stop")


def test_a_prompt_is_prefilled_once_and_finished_answers_make_room_at_once(tiny):
    async def main():
        async with engine_of(tiny(), max_batch_size=3) as engine:
            embedding = engine.model.module.get_input_embeddings()
            embedding.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
            await generate(engine, [Request(PROMPT, Sampling(length), 0) for length in (9, 2, 2, 4, 4)])

    seen = []
    asyncio.run(main())
    assert seen == [len(PROMPT), 3, 1, 3, 3, 3, 1, 1, 1]


@pytest.mark.parametrize("remote", [False, True], ids=["here", "remote"])
def test_updates_and_aborts_with_requests_in_flight(tiny, remote):
    old, new = load_plain(tiny()), load_plain(tiny(seed=1))
    long, short = Request(PROMPT, Sampling(450), 0), Request(PROMPT, Sampling(5, 0.5), 1)

    async def main():
        async with engine_of(tiny(), remote=remote, max_batch_size=3) as engine:
            endless = asyncio.create_task(engine.generate(Request(PROMPT, Sampling(10**6), 2)))
            spanning = asyncio.create_task(engine.generate(long))
            before = await engine.generate(short)
            await update(engine, new, 1)
            after = await engine.generate(short)  # while the old prefill of this very prompt is in use
            endless.cancel()
            results = before, after, await spanning
            if not remote:
                await asyncio.wait_for(engine._loop, 10)
            return results

    before, after, spanning = asyncio.run(main())
    assert gap(old, short, before).max() < 1e-4
    assert gap(new, short, after).max() < 1e-4
    assert (set(before.versions), set(after.versions)) == ({0}, {1})
    assert spanning.versions.tolist() == sorted(spanning.versions)
    assert set(spanning.versions) == {0, 1}
    assert gap(old, long, spanning)[spanning.versions == 0].max() < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "gpt_oss"])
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
            assert sum(seen) == sum(len(history) - 1 for history in histories)

            async def cost(number, prompt):
                seen.clear()
                request = Request(prompt, Sampling(1), 0, episode=number)
                assert gap(plain, request, await engine.generate(request)).max() < 1e-4
                return sum(seen)

            assert await cost(0, np.concatenate([histories[0][:-9], PROMPT[:4]])) <= 4  # a rewritten history
            await engine.release(1)
            assert await cost(1, histories[1]) == len(histories[1])
            await update(engine, plain, 1)
            assert await cost(2, histories[2]) == len(histories[2])

    asyncio.run(main())


def test_an_update_of_a_tied_embedding_reaches_the_head(tiny):
    plain, request = load_plain(tiny()), Request(PROMPT, Sampling(10), 0)
    plain.model.embed_tokens.weight.data[7] += 1

    async def main():
        async with engine_of(tiny()) as engine:
            await engine.pause()
            await engine.load_weights(
                DirectParcel({"model.embed_tokens.weight": plain.model.embed_tokens.weight.data}), 0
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
